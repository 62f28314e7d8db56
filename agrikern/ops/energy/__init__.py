"""SimAM: two reads of the input and one write. Backward keeps the input and two numbers a plane."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops.dispatch import Op
from agrikern.ops.energy import reference
from agrikern.ops.layout import channels_last, conversion_loses, in_layout
from agrikern.runtime.backend import needs_graph, needs_reference
from agrikern.runtime.maps import check_map, is_channels_last, new_map

OP = Op("energy")


def simam(x: Tensor, regularizer: float = 1e-4) -> Tensor:
    """x · σ(d² / 4v + ½): d is x less its plane's mean, and v the unbiased variance plus λ."""
    if needs_reference(x):
        return reference.simam(x, regularizer)
    check_map("x", x)
    kernels = OP.kernels(x, unless=None if needs_graph(x) else conversion_loses(x))
    if kernels is None:
        return reference.simam(x, regularizer)
    return in_layout(
        _SimAM.apply(kernels, channels_last(x), float(regularizer)), is_channels_last(x)
    )


class _SimAM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, x: Tensor, regularizer: float) -> Tensor:
        out, statistics = new_map(x), x.new_empty((len(x), 2, x.shape[1]), dtype=torch.float32)
        kernels.forward(x, regularizer, statistics, out)
        ctx.save_for_backward(x, statistics)
        ctx.kernels = kernels
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        x, statistics = ctx.saved_tensors
        ctx.kernels.backward(channels_last(grad), x, statistics, grad_x := new_map(x))
        return None, grad_x, None
