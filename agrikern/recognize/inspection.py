"""Decides whether a CUDA graph can stand for a block that we have no kernel for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from agrikern.program.guard import Guard
from agrikern.program.ir import Refusal
from agrikern.recognize.copies import with_own_tensors
from agrikern.recognize.modules import Method, is_torch_class
from agrikern.recognize.observer import observing
from agrikern.recognize.reads import Reads, State

_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_STOCK = ("torch.nn.modules.", "torch.nn.utils.parametriz")


class _OnOneDevice(TorchDispatchMode):
    """Refuses what a graph cannot hold: waiting for a value, and tensors on another device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        is_gather = name == "index" and all(i is None or i.dtype is torch.int64 for i in args[1])
        if not _WAITS.isdisjoint(func.tags) and not is_gather:
            raise Refusal(f"its forward waits for a tensor's values, in {name}")
        if name == "lift_fresh" or func.namespace not in ("aten", "prim", "prims"):
            raise Refusal(f"its forward makes a tensor on the host, or uses {func}")
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        if any(x.device != self.device for x in tensors):
            raise Refusal(f"its forward uses a tensor on another device, in {name}")
        return result


def inspect(
    module: nn.Module, method: Method | None, arguments: Sequence[Any], guard: Guard
) -> None:
    """Runs `method`, or else the module, on copies. Raises Refusal unless the call is pure."""
    for part in module.modules():
        cls = type(part)
        if part is not module and guard.has_hooks(part):
            raise Refusal("one of its parts has hooks")
        if is_torch_class(cls) and not cls.__module__.startswith(_STOCK):
            raise Refusal(f"it holds a {cls.__name__}")
        if isinstance(part, nn.SyncBatchNorm) and part.training:
            raise Refusal("SyncBatchNorm waits for other processes")
    device = next(x for x in tree_leaves(arguments) if isinstance(x, Tensor)).device
    reads = Reads(names={"forward"}, descendants=True)
    with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        twin = with_own_tensors(module, Tensor.clone)
        copies = tree_map_only(Tensor, Tensor.clone, list(arguments))
        try:
            with observing(twin, method, reads), _OnOneDevice(device):
                method(twin, *copies) if method else twin(*copies)
        except Refusal:
            raise
        except Exception as error:  # the user's code, which will raise again if it is at fault
            raise Refusal(f"a copy of it could not be run ({type(error).__name__})") from None
    if not {"item", "tolist", "numpy"}.isdisjoint(reads.names):
        raise Refusal("its forward waits for a tensor's values")
    State(module, method, reads, guard)
