"""Copies of a user's block, for recognition to run without touching the original."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from agrikern.program.ir import Refusal
from agrikern.recognize.modules import CACHE, FLAG, is_sealed

M = TypeVar("M", bound=nn.Module)


def stand_in(module: M) -> M:
    """A shallow copy with containers of its own, no hooks, and a plain forward."""
    twin = object.__new__(type(module))
    for name, value in module.__dict__.items():
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, twin)
        elif isinstance(value, dict) and "_hooks" in name:
            value = type(value)()
        elif isinstance(value, dict | list | set | np.ndarray):
            value = copy.copy(value)
        twin.__dict__[name] = value
    twin.__dict__.update({FLAG: False, CACHE: None, "_compiled_call_impl": None})
    return twin


def with_own_tensors(module: M, convert: Callable[[Tensor], Tensor]) -> M:
    """A stand-in all the way down, whose tensors are what `convert` makes of the module's."""
    if is_sealed(module):
        raise Refusal(f"its {type(module).__name__} is compiled, or has a `__call__` of its own")
    twin = stand_in(module)
    for name, child in twin._modules.items():
        twin._modules[name] = None if child is None else with_own_tensors(child, convert)
    stores: tuple[dict[str, Any], ...] = twin._parameters, twin._buffers, twin.__dict__
    for store in stores:
        for name, value in store.items():
            if isinstance(value, Tensor):
                own = convert(value.detach())
                is_parameter = store is twin._parameters
                store[name] = nn.Parameter(own, own.is_floating_point()) if is_parameter else own
    return twin


def in_double(module: M) -> M:
    """On the CPU. A tensor without values becomes ones."""

    def convert(x: Tensor) -> Tensor:
        dtype = torch.float64 if x.is_floating_point() else x.dtype
        return (torch.ones_like(x, device="cpu") if x.is_meta else x).to("cpu", dtype, copy=True)

    return with_own_tensors(module, convert)
