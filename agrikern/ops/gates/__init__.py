"""CBAM and SE: three reads of the input and one write. The half-gated map is never stored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops import norm_act
from agrikern.ops.activation import IDENTITY
from agrikern.ops.autograd import first_order, only_needed
from agrikern.ops.dispatch import Op
from agrikern.ops.gates import arguments, reference
from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.ops.gates.saved import Routed, Saved
from agrikern.ops.layout import as_read, channels_last
from agrikern.ops.layout import in_layout as in_layout
from agrikern.ops.norm import Epilogue as Epilogue
from agrikern.ops.norm import check_norm, norm_operands
from agrikern.ops.norm_act.bound import BoundNorm
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.backend import needs_graph as needs_graph
from agrikern.runtime.backend import needs_reference as needs_reference
from agrikern.runtime.backend import without_autocast
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import MapSpec
from agrikern.runtime.maps import is_channels_last as is_channels_last
from agrikern.runtime.maps import new_map as new_map

OP = Op("gates")
MAX_POSITION = 1 << 24  # kernels hold the position of a maximum in a float


def cbam(x: Tensor, channel: ChannelGate, spatial: SpatialGate | None = None) -> Tensor:
    """s · a · x, for a channel gate a and a spatial gate s. With `channel` alone, it is SE."""
    if not isinstance(channel, ChannelGate):
        raise TypeError(f"channel must be a ChannelGate, got {type(channel).__name__}")
    if spatial is not None and not isinstance(spatial, SpatialGate):
        raise TypeError(f"spatial must be a SpatialGate or None, got {type(spatial).__name__}")
    check_norm(spatial and spatial.norm)
    return Gates(x, channel, spatial).run()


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

    def reference(self, x: Tensor, *weights: Any) -> Tensor:  # type: ignore[override]
        return reference.cbam(x, *arguments.with_weights(self.channel, self.spatial, *weights))

    def check(self) -> None:
        arguments.check(self.x, self.channel, self.spatial)

    def plan(self) -> Run | None:
        x = self.x
        batch, channels, height, width = x.shape
        fits = max(channels, height * width) <= MAX_POSITION
        kernels = OP.kernels(
            x, self.channel, unless=None if fits else "over 2²⁴ pixels or channels"
        )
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
        plan = _Plan(kernels, *arguments.with_weights(self.channel, self.spatial, *blanks), norm)
        _, convert = as_read(x, x.dtype)
        return converting(partial(direct_apply(_Gates), plan), [convert])


class _Plan(NamedTuple):
    kernels: ModuleType
    channel: ChannelGate  # for its settings
    spatial: SpatialGate | None
    norm: BoundNorm | None


class _Gates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, *weights: Any) -> Tensor:
        kernels = plan.kernels
        channel, spatial = arguments.with_weights(plan.channel, plan.spatial, *weights)
        pooled, gate = kernels.channel_gate(x, channel)
        planes = logits = ctx.norm_backward = None
        if spatial:
            planes, logits = kernels.spatial_logits(x, gate, spatial)
            if plan.norm:
                epilogue = plan.norm.epilogue(logits, *norm_operands(spatial.norm))
                ctx.norm_backward = partial(plan.norm.backward, z=logits, epilogue=epilogue)
                logits = plan.norm.forward(logits, epilogue, None, plan.norm.new_output())
        # The running statistics are left out: the next batch changes them.
        ctx.save_for_backward(x, *weights[:8])
        ctx.plan = plan
        ctx.gates = Saved(pooled, gate, planes, logits)
        return kernels.apply_gates(x, ctx.gates)

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = tensors
        plan: _Plan = ctx.plan
        kernels = plan.kernels
        saved = ctx.gates
        channel, spatial = arguments.with_weights(
            plan.channel, plan.spatial, *weights, None, None, None
        )
        grad = channels_last(grad)
        routed = Routed()
        spatial_grads: list[Tensor | None] = []
        if spatial:
            routed, spatial_grads = _spatial_backward(
                kernels, grad, x, saved, spatial, ctx.norm_backward
            )

        inputs = grad, x, saved, spatial, routed, channel.share_ties
        partial_sums, partial_ties = kernels.gate_gradient(*inputs)
        grad_pooled, mlp_grads = _mlp_backward(partial_sums.sum(1), saved, channel)
        ties = partial_ties.sum(1) if channel.share_ties else partial_ties.amin(1)
        grad_pooled[:, 0] /= x.shape[2] * x.shape[3]
        if channel.share_ties:
            grad_pooled[:, 1] /= ties
        grad_x = (
            kernels.input_gradient(*inputs, grad_pooled, ties) if ctx.needs_input_grad[1] else None
        )
        return only_needed(ctx, (None, grad_x, *mlp_grads, *spatial_grads))


def _spatial_backward(
    kernels: ModuleType,
    grad: Tensor,
    x: Tensor,
    saved: Saved,
    spatial: SpatialGate,
    norm_backward: Callable[[Tensor], tuple[Tensor, Tensor]] | None,
) -> tuple[Routed, list[Tensor | None]]:
    grad_logits, ties = kernels.logit_gradient(grad, x, saved, spatial)
    norm_grads: Any = ()
    if norm_backward:
        grad_logits, norm_grads = norm_backward(grad_logits)
    grad_planes, partial_sums = kernels.spatial_conv_gradient(x, saved, spatial, grad_logits)
    grad_bias = None if spatial.bias is None else grad_logits.sum().view(1)
    return Routed(grad_planes, ties), [partial_sums.sum(0, keepdim=True), grad_bias, *norm_grads]


def _mlp_backward(
    grad_gate: Tensor, saved: Saved, mlp: ChannelGate
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients of the pools, [B, 2, C], and of the MLP's tensors. All are a few kilobytes."""
    a, pools = saved.gate, 1 + mlp.with_max
    slope = ((a > 0) & (a < 1)) / 6 if mlp.hard_sigmoid else a * (1 - a)
    # One row per image and pool.
    grad = (grad_gate * slope).repeat_interleave(pools, 0)
    inputs, first = saved.pooled[:, :pools].flatten(0, 1), mlp.first.flatten(1).float()
    second_grads: list[Tensor | None] = [None, None]
    with without_autocast(a):
        if mlp.second is not None:
            u = F.linear(inputs, first, None if mlp.first_bias is None else mlp.first_bias.float())
            second_grads = [
                (grad.T @ F.leaky_relu(u, mlp.slope)).view(mlp.second.shape),
                grad.sum(0),
            ]
            grad = grad @ mlp.second.flatten(1).float()
            grad = torch.where(u > 0, grad, grad * mlp.slope)
        grad_pooled = F.pad((grad @ first).view(len(a), pools, -1), (0, 0, 0, 2 - pools))
        return grad_pooled, [(grad.T @ inputs).view(mlp.first.shape), grad.sum(0), *second_grads]
