"""Copies of a user's block, for recognition to run without touching the original."""

import copy
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from agrikern.layers.fusion.wrapper import FLAG

M = TypeVar("M", bound=nn.Module)


def stand_in(module: M) -> M:
    """A shallow copy with containers of its own, no hooks, and a plain forward."""
    twin = object.__new__(type(module))
    for name, value in module.__dict__.items():
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, twin)
        elif isinstance(value, dict | list | set):
            value = type(value)() if "_hooks" in name else copy.copy(value)
        twin.__dict__[name] = value
    twin.__dict__.update({FLAG: False, "_compiled_call_impl": None})
    return twin


def in_double(module: M) -> M:
    """A stand-in all the way down, with its own fp64 tensors on the CPU."""
    twin = stand_in(module)
    for name, child in twin._modules.items():
        twin._modules[name] = None if child is None else in_double(child)
    stores: tuple[dict[str, Any], ...] = twin._parameters, twin._buffers, twin.__dict__
    for store in stores:
        for name, value in store.items():
            if hasattr(value, "is_floating_point"):
                own = value.detach().cpu()
                own = own.double().clone() if own.is_floating_point() else own.clone()
                store[name] = nn.Parameter(own) if store is twin._parameters else own
    return twin
