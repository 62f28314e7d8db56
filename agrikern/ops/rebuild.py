"""Keeps one map per layer for backward, where PyTorch keeps three.

A layer's output is act(norm(z)), and its own backward keeps z anyway. So inside `rebuilding()`, an
op that would save that output saves how to make it again, which costs one pass in backward.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

Rebuild = Callable[[], Tensor]

ORIGIN = "_agrikern_origin"  # on an output, for as long as no code but ours has seen it
# On a GPU a smaller map costs more in Python and launches than its memory is worth.
MIN_GPU_ELEMENTS = 1 << 22


def hold(x: Tensor) -> Rebuild:
    """Gives x back later: from its origin, or else itself with autograd's check for changes."""
    version, rebuild = x.__dict__.get(ORIGIN, (None, None))
    if version == x._version:
        return rebuild
    kept, version = x.detach(), x._version

    def unchanged() -> Tensor:
        if kept._version != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(kept.shape)}"
            )
        return kept

    return unchanged


def _active_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def rebuilding(x: Tensor) -> AbstractContextManager[Any]:
    """Not under another's hooks: activation checkpointing and offloading must see every tensor."""
    if not torch.is_grad_enabled() or not (x.is_cpu or x.numel() >= MIN_GPU_ELEMENTS):
        return nullcontext()
    if _active_hooks() or torch._C._autograd._saved_tensors_hooks_get_disabled_error_message():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(hold, lambda rebuild: rebuild())


def is_rebuilding() -> bool:
    return bool(hooks := _active_hooks()) and hooks[0] is hold


def offer(y: Tensor, rebuild: Rebuild) -> None:
    y.__dict__[ORIGIN] = y._version, rebuild


def withdraw(y: Tensor) -> None:
    """For a tensor on its way to other code, which may write to it unseen, or pickle it."""
    y.__dict__.pop(ORIGIN, None)
