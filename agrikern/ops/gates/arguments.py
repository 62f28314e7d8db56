"""The two halves of CBAM, in all their variants."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops.norm import Norm, with_operands
from agrikern.runtime.maps import check_map, check_tensor, matmul_dtypes


class ChannelGate(NamedTuple):
    """a = σ(f(mean) + f(max)) over each image, with f(v) = second · act(first · v + bias) + bias.

    Weights are [outputs, inputs], as a Linear's or a 1×1 conv's. Without `second`, f is one layer.
    """

    first: Tensor
    first_bias: Tensor | None = None
    second: Tensor | None = None
    second_bias: Tensor | None = None
    slope: float = 0.0  # of act, a leaky ReLU
    with_max: bool = True
    hard_sigmoid: bool = False
    share_ties: bool = False  # equal maxima share the gradient, as in amax, or the first takes it

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.first, self.first_bias, self.second, self.second_bias


class SpatialGate(NamedTuple):
    """s = σ(norm(conv(mean ‖ max))) over the channels of a · x. `weight` is [1, 2, k, k], k odd."""

    weight: Tensor
    bias: Tensor | None = None
    norm: Norm | None = None
    max_first: bool = False
    share_ties: bool = False

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, *(self.norm.tensors if self.norm else ())


def with_weights(
    channel: ChannelGate,
    spatial: SpatialGate | None,
    first: Any,
    first_bias: Any,
    second: Any,
    second_bias: Any,
    weight: Any = None,
    bias: Any = None,
    *norm: Any,
) -> tuple[ChannelGate, SpatialGate | None]:
    """The same settings with other tensors."""
    channel = ChannelGate(
        first=first,
        first_bias=first_bias,
        second=second,
        second_bias=second_bias,
        slope=channel.slope,
        with_max=channel.with_max,
        hard_sigmoid=channel.hard_sigmoid,
        share_ties=channel.share_ties,
    )
    if spatial is None:
        return channel, None
    return channel, SpatialGate(
        weight=weight,
        bias=bias,
        norm=with_operands(spatial.norm, *norm),
        max_first=spatial.max_first,
        share_ties=spatial.share_ties,
    )


def weight_dtypes(x: Tensor) -> tuple[torch.dtype, ...]:
    """That a gate's weights may have. Kernels widen them, so fp32 ones serve half maps too."""
    return *matmul_dtypes(x)[1], *[torch.float32] * (x.element_size() == 2)


def check(x: Tensor, channel: ChannelGate, spatial: SpatialGate | None) -> None:
    check_map("x", x)
    batch, channels, height, width = x.shape
    device = x.device
    dtypes = weight_dtypes(x)
    if not isinstance(channel.first, Tensor) or channel.first.ndim < 2 or not len(channel.first):
        raise TypeError(f"channel.first must be a weight matrix, got {channel.first!r}")
    hidden = channels if channel.second is None else len(channel.first)
    if channel.second is None and channel.second_bias is not None:
        raise ValueError("channel.second_bias needs channel.second")
    shapes = (hidden, channels), (hidden,), (channels, hidden), (channels,)
    for name, tensor, shape in zip(channel._fields, channel.tensors, shapes, strict=False):
        if tensor is not None:
            is_conv = isinstance(tensor, Tensor) and tensor.ndim == 4 and len(shape) == 2
            check_tensor(
                f"channel.{name}", tensor, (*shape, 1, 1) if is_conv else shape, device, dtypes
            )
    if spatial is None:
        return
    check_map("spatial.weight", spatial.weight)
    size = spatial.weight.shape[2] | 1
    check_tensor("spatial.weight", spatial.weight, (1, 2, size, size), device, dtypes)
    if spatial.bias is not None:
        check_tensor("spatial.bias", spatial.bias, (1,), device, dtypes)
    if spatial.norm:
        spatial.norm.check((batch, 1, height, width), device, matmul_dtypes(x)[0])
