"""What recognition needs to know of modules and their methods."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.jit import ScriptModule

# On an instance: True where fusing is wanted, or the Snapshot that `freeze` took.
FLAG = "_agrikern"
CACHE = "_agrikern_programs"
STORES = ("_parameters", "_buffers", "_modules")
# A DataParallel replica has two more attributes.
BOOKKEEPING = {*vars(nn.Module()), FLAG, CACHE, "_is_replica", "_former_parameters"} - {"training"}

# Where the hosts keep the loop. Their `forward` only chooses between it and test-time augmentation.
LOOP_METHODS = ("_forward_once", "forward_once", "_predict_once")

Method = Callable[..., Any]


def is_torch_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "torch"


def is_sealed(module: nn.Module) -> bool:
    """Whether its call may do more than run `forward`, as TorchScript's does."""
    return isinstance(module, ScriptModule) or type(module).__call__ is not nn.Module.__call__


def unwrapped(function: Any) -> Any:
    """The plain method behind our wrapper. A user's decorator around the wrapper stays."""
    is_ours = inspect.isfunction(function) and vars(function).get("wrapper") is function
    return vars(function)["plain"] if is_ours else function


def has_layer_loop(block: nn.Module) -> bool:
    """The hosts' convention: `model` is a Sequential whose layers name their inputs in `f`."""
    layers = block._modules["model"] if "model" in block._modules else None  # noqa: SIM401 (TorchScript)
    return isinstance(layers, nn.Sequential) and all(hasattr(layer, "f") for layer in layers)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
