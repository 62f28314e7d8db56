"""Efficient channel attention (Wang et al., 2020): two reads of the input and one write.

Backward keeps the input and two numbers a plane.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.autograd import Gradients, first_order, only_needed
from agrikern.ops.dispatch import Op
from agrikern.ops.eca import reference
from agrikern.ops.gates.arguments import weight_dtypes
from agrikern.ops.layout import (
    as_read,
    channels_last,
    in_layout,
    is_nchw_on_cpu,
    nchw_fallback_reason,
)
from agrikern.ops.norm_act.bound import as_planned
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.backend import needs_graph
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import MapSpec, check_floating, check_map, check_tensor

OP = Op("eca")


def efficient_channel_attention(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x · σ(conv1d(the channels' means)). `weight` is [1, 1, k], with k odd and zero padding."""
    return Eca(x, weight, bias).run()


@dataclass
class Eca(Operation):
    name = OP.name

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None

    def operands(self) -> tuple[Any, ...]:
        return self.x, self.weight, self.bias

    def reference(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return reference.efficient_channel_attention(x, weight, bias)

    def check(self) -> None:
        check_map("x", self.x)
        dtypes = weight_dtypes(self.x)
        size = check_floating("weight", self.weight).numel()
        if size % 2 == 0:
            raise ValueError(f"weight must have an odd number of taps, got {size}")
        check_tensor("weight", self.weight, (1, 1, size), self.x.device, dtypes)
        if self.bias is not None:
            check_tensor("bias", self.bias, (1,), self.x.device, dtypes)

    def plan(self) -> Run | None:
        x = self.x
        stays_nchw = is_nchw_on_cpu(x)
        kernels = OP.kernels(x, unless=None if stays_nchw else nchw_fallback_reason(x))
        if kernels is None:
            return None
        spec, convert = (None, None) if stays_nchw else as_read(x, x.dtype)
        bound = kernels.BoundEca(spec, size=self.weight.numel())

        def infer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return bound.forward(x, weight, bias)[0]

        trains = needs_graph(*self.operands())
        return converting(partial(direct_apply(_Eca), bound, spec) if trains else infer, [convert])


class _Eca(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, bound: Any, spec: MapSpec | None, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        out, ctx.means, ctx.gate = bound.forward(x, weight, bias)
        ctx.save_for_backward(x, weight, bias)
        ctx.bound = bound
        ctx.spec = spec
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> Gradients:
        x, weight, bias = saved
        grads = ctx.bound.backward(
            grad=channels_last(grad) if ctx.spec else in_layout(grad, keep_channels_last=False),
            x=as_planned(x, ctx.spec) if ctx.spec else x.contiguous(),
            weight=weight,
            bias=bias,
            means=ctx.means,
            gate=ctx.gate,
            needs_grad_x=ctx.needs_input_grad[2],
        )
        return only_needed(ctx, (None, None, *grads))
