"""Copies of a user's block, for recognition to run without touching the original."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from agrikern.layers.fusion import Refusal
from agrikern.layers.fusion.wrapper import FLAG

M = TypeVar("M", bound=nn.Module)
SCALARS = (bool, int, float, str)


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


@contextmanager
def stateless(twin: nn.Module) -> Iterator[None]:
    """Refuses a forward that changes a setting, such as a counter: a fused one would not."""
    owners = [vars(module) for module in twin.modules()]
    before = [(own, key, x) for own in owners for key, x in own.items() if type(x) in SCALARS]
    yield
    for own, key, value in before:
        if type(own.get(key)) not in SCALARS or own.get(key) != value:
            raise Refusal(f"its forward changes `{key}`")
