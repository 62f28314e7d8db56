"""What the loss ops share: a kernel gives each loss with its slope, so backward is one product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.autograd import first_order

REDUCTIONS = ("none", "mean", "sum")


def check_reduction(reduction: str) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, got {reduction!r}")


def reduce(losses: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    """The mean of no losses is 0."""
    if reduction != "none":
        losses = losses.sum() / (max(losses.numel(), 1) if reduction == "mean" else 1)
    return losses.to(dtype)


class WithSlopes(torch.autograd.Function):
    """`kernel(x)` gives losses [n], and their slopes in the shape of x, [n] or [n, 4]."""

    @staticmethod
    def forward(ctx: Any, kernel: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        losses, slopes = kernel(x)
        ctx.save_for_backward(slopes, x)
        return losses

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[None, Tensor]:
        slopes, _ = saved
        return None, slopes * (grad if slopes.ndim == 1 else grad[:, None])
