"""The stride-1 max pools of SPP, SPPF and SPPCSPC in one pass. Backward stores no indices."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops.dispatch import Op
from agrikern.ops.layout import channels_last, in_layout
from agrikern.ops.pyramid import reference
from agrikern.runtime.backend import needs_reference
from agrikern.runtime.maps import check_map, is_channels_last

OP = Op("pyramid")


def pyramid_pool(x: Tensor, sizes: Sequence[int] = (5, 9, 13), cascade: bool = False) -> Tensor:
    """Max pools of x with these odd window sizes, concatenated: [B, len(sizes)·C, H, W].

    With `cascade`, each pools the result of the one before, as in SPPF. (5, 5, 5) in cascade has
    the values of (5, 9, 13), but breaks ties differently, so their gradients differ.
    """
    valid = isinstance(sizes, tuple | list) and len(sizes) > 0
    if not valid or not all(isinstance(k, int) and 0 < k < 2**31 and k % 2 for k in sizes):
        raise ValueError(f"sizes must be a list of odd positive integers, got {sizes!r}")
    if needs_reference(x):
        return reference.pyramid_pool(x, sizes, cascade)
    check_map("x", x)
    radii = [k // 2 for k in sizes]
    kernels = OP.kernels(x, radii)
    if kernels is None:
        return reference.pyramid_pool(x, sizes, cascade)
    y = _PyramidPool.apply(channels_last(x), kernels, radii, bool(cascade))
    return in_layout(y, is_channels_last(x))


class _PyramidPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernels: ModuleType, radii: list[int], cascade: bool
    ) -> Tensor:
        out = kernels.forward(x, radii, cascade)
        ctx.save_for_backward(x, out if cascade else None)
        ctx.kernels, ctx.options = kernels, (radii, cascade)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = ctx.kernels.backward(channels_last(grad), *ctx.saved_tensors, *ctx.options)
        return grad_x, None, None, None
