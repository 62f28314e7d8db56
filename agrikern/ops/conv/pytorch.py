"""The convs and gradients that come from PyTorch: oneDNN on the CPU and cuDNN on the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.conv.arguments import Geometry
from agrikern.parity.case import Shape
from agrikern.runtime.maps import MapSpec, cast, is_unsafe_in_channels_last


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """A dense channels-last map, of operands that already have the conv's dtype."""
    bias = None if bias is None else cast(bias, weight.dtype)
    z = torch.conv2d(x, weight, bias, *geometry)
    return z.contiguous(memory_format=torch.channels_last)


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    needs_grad_x: bool,
    needs_grad_weight: bool,
) -> tuple[Tensor | None, Tensor | None]:
    if not (needs_grad_x or needs_grad_weight):
        return None, None
    stride, padding, dilation, groups = geometry
    if x.is_cpu and needs_grad_weight and is_unsafe_in_channels_last(weight, stride):
        x = x.contiguous()
    options = (
        stride,
        padding,
        dilation,
        False,
        (0, 0),
        groups,
        (needs_grad_x, needs_grad_weight, False),
    )
    return torch.ops.aten.convolution_backward.default(grad, x, weight, None, *options)[:2]


def bind_backward(x_spec: MapSpec, filter_shape: Shape, geometry: Geometry) -> Callable[..., Any]:
    def gradients(
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        needs_grad_x: bool,
        needs_grad_weight: bool,
        is_spent: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        """`is_spent` would allow x's gradient to overwrite x."""
        return backward(grad, x, weight, geometry, needs_grad_x, needs_grad_weight)

    return gradients
