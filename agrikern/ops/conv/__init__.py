"""Convolution over a list of sources, with batch normalisation, activation and residual.

At inference everything after the convolution is its epilogue. With batch statistics or gradients,
the norm is a second pass, and only the convolution's own output is kept for backward.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.conv import arguments, reference
from agrikern.ops.conv.arguments import ConvArguments, Filter, Geometry, Pair, Source
from agrikern.ops.conv.dense import OP, pack_filter
from agrikern.ops.conv.planning import plan_conv
from agrikern.ops.norm import Norm, check_norm
from agrikern.ops.operation import Run
from agrikern.runtime.backend import needs_reference
from agrikern.runtime.maps import check_map, check_tensor, matmul_dtypes

__all__ = ["Conv", "conv_bn_act", "pack_filter"]


def conv_bn_act(
    x: Tensor | Source | Sequence[Tensor | Source],
    weight: Tensor | Filter,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    activation: Activation | str | None = None,
    residual: Tensor | None = None,
    *,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
) -> Tensor:
    """activation(norm(conv2d(x, weight, bias))) + residual.

    A list stands for its concatenation along the channels, which a 1×1 convolution never writes.
    The result is channels-last if the weight or every source is.
    """
    check_norm(norm)
    call = Conv(
        sources=arguments.as_sources("x", x),
        filter=weight if isinstance(weight, Filter) else Filter(weight),
        bias=bias,
        geometry=Geometry.of(stride, padding, dilation, groups),
        norm=norm,
        activation=Activation.of(activation),
        residual=residual,
    )
    if residual is not None and not needs_reference(*call.operands()):
        call.check()
        first = call.sources[0].tensor
        shape = arguments.output_shape(call.sources, call.filter.weight, call.geometry)
        check_tensor("residual", residual, shape, first.device, matmul_dtypes(first)[:1])
    return call.run()


@dataclass
class Conv(ConvArguments):
    name = OP.name

    def reference(self, *operands: Any) -> Tensor:
        return reference.conv_bn_act(self, *operands)

    def check(self) -> None:
        first = self.sources[0].tensor
        weight = self.filter.weight
        check_map("x" if len(self.sources) == 1 else "x[0]", first)
        dtype, dtypes = matmul_dtypes(first)
        arguments.check(self.sources, weight, self.geometry, dtypes)
        if self.bias is not None:
            check_tensor("bias", self.bias, weight.shape[:1], first.device, dtypes)
        if self.norm:
            shape = arguments.output_shape(self.sources, weight, self.geometry)
            self.norm.check(shape, first.device, dtype)

    def plan(self) -> Run | None:
        return plan_conv(self)
