"""Opens the hosts' pickled checkpoints without importing or running anything that they name."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.models.grammar import ModelError


class Record:
    """Stands in for any class or function that a pickle names. It only keeps its state."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


def _stand_in(full_name: str) -> type:
    module, _, name = full_name.rpartition(".")
    return type(name, (Record,), {"__module__": module})


def read(path: Path) -> Any:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: Any = [(_stand_in(name), name) for name in names]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (ValueError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ModelError(f"{path}: not a whole, safe PyTorch checkpoint ({reason})") from None


def is_module(value: Any) -> bool:
    """Classes that the process has already allowed arrive as themselves."""
    return isinstance(value, Record | nn.Module) and "_modules" in vars(value)


def named_modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every path, even where two lead to one object. Each ends in a dot, but for the root's."""
    yield prefix, module
    for name, child in vars(module)["_modules"].items():
        if is_module(child):
            yield from named_modules(child, f"{prefix}{name}.")


def state_dict(model: Any) -> dict[str, Tensor]:
    state = {}
    for prefix, module in named_modules(model):
        members = vars(module)
        unsaved = members.get("_non_persistent_buffers_set", ())
        for name, tensor in (members["_parameters"] | members["_buffers"]).items():
            if tensor is not None and name not in unsaved:
                state[prefix + name] = tensor.detach()
    return state
