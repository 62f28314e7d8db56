"""YOLOv7's 2×2 max pool. Backward finds each winner again, so no indices are stored."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops.dispatch import Op
from agrikern.ops.layout import channels_last, in_layout
from agrikern.ops.max_pool import reference
from agrikern.runtime.backend import needs_reference
from agrikern.runtime.maps import check_map, is_channels_last, new_map

OP = Op("max_pool")


def max_pool_2x2(x: Tensor) -> Tensor:
    """The maximum of each 2×2 square. An odd last row or column is dropped."""
    if needs_reference(x):
        return reference.max_pool_2x2(x)
    check_map("x", x)
    if min(x.shape[2:]) < 2:
        raise ValueError(f"x must be at least 2×2, got shape {tuple(x.shape)}")
    kernels = OP.kernels(x)
    if kernels is None:
        return reference.max_pool_2x2(x)
    return in_layout(_MaxPool.apply(channels_last(x), kernels), is_channels_last(x))


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: ModuleType) -> Tensor:
        batch, channels, height, width = x.shape
        out = new_map(x, (batch, channels, height // 2, width // 2))
        kernels.forward(x, out)
        ctx.save_for_backward(x)
        ctx.kernels = kernels
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        grad_x = new_map(x)
        if x.shape[2] % 2 or x.shape[3] % 2:
            grad_x.zero_()
        ctx.kernels.backward(channels_last(grad), x, grad_x)
        return grad_x, None
