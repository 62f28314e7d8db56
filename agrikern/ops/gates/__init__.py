"""CBAM and SE: three reads of the input and one write. The half-gated map is never stored."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops import norm_act
from agrikern.ops.activation import IDENTITY
from agrikern.ops.autograd import first_order, only_needed
from agrikern.ops.dispatch import Op
from agrikern.ops.gates import arguments, reference
from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.ops.gates.saved import LogitGradient
from agrikern.ops.layout import as_read, channels_last
from agrikern.ops.library import compilable
from agrikern.ops.norm import check_norm, norm_operands
from agrikern.ops.norm_act.bound import BoundNorm, as_planned
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import MapSpec

OP = Op("gates")
PARAMETERS = 8  # the most weights that come before the running statistics
MAX_POSITION = 1 << 24  # kernels hold the position of a maximum in a float


def cbam(x: Tensor, channel: ChannelGate, spatial: SpatialGate | None = None) -> Tensor:
    """s · a · x, for a channel gate a and a spatial gate s. With `channel` alone, it is SE."""
    if not isinstance(channel, ChannelGate):
        raise TypeError(f"channel must be a ChannelGate, got {type(channel).__name__}")
    if spatial is not None and not isinstance(spatial, SpatialGate):
        raise TypeError(f"spatial must be a SpatialGate or None, got {type(spatial).__name__}")
    check_norm(spatial and spatial.norm)
    return Gates(x, channel, spatial).run()


@compilable
@dataclass
class Gates(Operation):
    name = OP.name

    x: Tensor
    channel: ChannelGate
    spatial: SpatialGate | None

    def operands(self) -> tuple[Any, ...]:
        spatial = self.spatial
        pixel_gate = (spatial.weight, spatial.bias, *norm_operands(spatial.norm)) if spatial else ()
        return self.x, *self.channel.tensors, *pixel_gate

    def reference(self, x: Tensor, *weights: Any) -> Tensor:
        return reference.cbam(x, *arguments.with_weights(self.channel, self.spatial, *weights))

    def check(self) -> None:
        arguments.check(self.x, self.channel, self.spatial)

    def plan(self) -> Run | None:
        x = self.x
        batch, channels, height, width = x.shape
        fits = max(channels, height * width) <= MAX_POSITION
        kernels = OP.kernels(x, unless=None if fits else "over 2²⁴ pixels or channels")
        if kernels is None:
            return None
        norm = None
        if self.spatial and self.spatial.norm:  # of the logits, in the paper's own layout
            norm_kernels = norm_act.OP.kernels(x.new_empty(1, dtype=torch.float32))
            if norm_kernels is None:
                return None
            logits = MapSpec((batch, 1, height, width), torch.float32, x.device, stride=1)
            norm = BoundNorm(norm_kernels, logits, self.spatial.norm, IDENTITY)
        blanks = [None] * (len(self.operands()) - 1)
        channel, spatial = arguments.with_weights(self.channel, self.spatial, *blanks)
        spec, convert = as_read(x, x.dtype)
        bound = kernels.BoundGates(spec, self.channel, self.spatial)
        plan = _Plan(bound, spec, channel, spatial, norm)
        return converting(partial(direct_apply(_Gates), plan), [convert])


class _Plan(NamedTuple):
    bound: Any  # the BoundGates of cpu.py or gpu.py
    x: MapSpec
    channel: ChannelGate  # for its settings
    spatial: SpatialGate | None
    norm: BoundNorm | None


class _Gates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, *weights: Any) -> Tensor:
        bound = plan.bound
        channel, spatial = arguments.with_weights(plan.channel, plan.spatial, *weights)
        saved = bound.channel_gate(x, channel)
        if spatial:
            planes, logits = bound.spatial_logits(x, saved.gate, spatial)
            if plan.norm:
                epilogue = plan.norm.epilogue(logits, *norm_operands(spatial.norm))
                ctx.norm_backward = partial(plan.norm.backward, z=logits, epilogue=epilogue)
                logits = plan.norm.forward(logits, epilogue, None, plan.norm.new_output())
            saved = saved._replace(planes=planes, logits=logits)
        # The running statistics are left out: the next batch changes them.
        ctx.save_for_backward(x, *weights[:PARAMETERS])
        ctx.plan = plan
        ctx.gates = saved
        return bound.apply(x, saved)

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = tensors
        plan: _Plan = ctx.plan
        channel, spatial = arguments.with_weights(
            plan.channel, plan.spatial, *weights, None, None, None
        )
        x = as_planned(x, plan.x)
        grad = channels_last(grad)
        logits = LogitGradient()
        norm_grads: Any = ()
        if spatial:
            logits = plan.bound.logit_gradient(grad, x, ctx.gates, spatial)
        if plan.norm:
            before_norm, norm_grads = ctx.norm_backward(logits.grad)
            logits = logits._replace(grad=before_norm)
        grads = plan.bound.gradients(
            grad, x, ctx.gates, channel, spatial, logits, needs_grad_x=ctx.needs_input_grad[1]
        )
        return only_needed(ctx, (None, *grads, *norm_grads))
