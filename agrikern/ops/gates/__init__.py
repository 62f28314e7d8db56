"""CBAM and SE: three reads of the input and one write. The half-gated map is never stored."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops import norm_act
from agrikern.ops.activation import IDENTITY
from agrikern.ops.autograd import only_needed
from agrikern.ops.dispatch import Op
from agrikern.ops.gates import arguments, reference
from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.ops.gates.saved import Routed, Saved
from agrikern.ops.layout import channels_last, in_layout
from agrikern.ops.norm import Epilogue
from agrikern.runtime.backend import needs_graph, needs_reference, without_autocast
from agrikern.runtime.maps import is_channels_last, new_map

OP = Op("gates")
MAX_POSITION = 1 << 24  # kernels hold the position of a maximum in a float


def cbam(x: Tensor, channel: ChannelGate, spatial: SpatialGate | None = None) -> Tensor:
    """s · a · x, for a channel gate a and a spatial gate s. With `channel` alone, it is SE."""
    if not isinstance(channel, ChannelGate):
        raise TypeError(f"channel must be a ChannelGate, got {type(channel).__name__}")
    if spatial is not None and not isinstance(spatial, SpatialGate):
        raise TypeError(f"spatial must be a SpatialGate or None, got {type(spatial).__name__}")
    tensors = x, *channel.tensors, *(spatial.tensors if spatial else ())
    if needs_reference(*tensors):
        return reference.cbam(x, channel, spatial)
    arguments.check(x, channel, spatial)
    fits = max(x.shape[1], x.shape[2] * x.shape[3]) <= MAX_POSITION
    kernels = OP.kernels(x, channel, unless=None if fits else "over 2²⁴ pixels or channels")
    if kernels is None:
        return reference.cbam(x, channel, spatial)

    source = channels_last(x)
    saved, normed = Saved(*kernels.channel_gate(source, channel)), None
    if spatial:
        planes, logits = kernels.spatial_logits(source, saved.gate, spatial)
        if spatial.norm:  # of the logits, in the paper's own layout
            if (norm_kernels := norm_act.OP.kernels(logits)) is None:
                return reference.cbam(x, channel, spatial)
            epilogue, from_batch = norm_act.prepare(norm_kernels, logits, spatial.norm, IDENTITY)
            normed = norm_kernels, logits, epilogue, from_batch
            logits = norm_kernels.forward(logits, epilogue, None, new_map(logits))
        saved = Saved(saved.pooled, saved.gate, planes, logits)
    if needs_graph(*tensors):
        y = _Gates.apply((kernels, channel, spatial, saved, normed), source, *tensors[1:9])
    else:
        y = kernels.apply_gates(source, saved)
    return in_layout(y, is_channels_last(x))


class _Gates(torch.autograd.Function):
    """Given both gates. Its tensors are x, the MLP's four, then the spatial conv's and norm's."""

    @staticmethod
    def forward(ctx: Any, state: Any, x: Tensor, *parameters: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, *parameters)
        ctx.state = state
        kernels, _, _, saved, _ = state
        return kernels.apply_gates(x, saved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters = ctx.saved_tensors
        kernels, channel, spatial, saved, normed = ctx.state
        channel, grad = ChannelGate(*parameters[:4], *channel[4:]), channels_last(grad)
        routed, spatial_grads = Routed(), list[Tensor | None]()
        if spatial:
            spatial = spatial._replace(weight=parameters[4])
            routed, spatial_grads = _spatial_backward(kernels, grad, x, saved, spatial, normed)

        inputs = grad, x, saved, spatial, routed, channel.share_ties
        partial, partial_ties = kernels.gate_gradient(*inputs)
        grad_pooled, mlp_grads = _mlp_backward(partial.sum(1), saved, channel)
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
    normed: tuple[ModuleType, Tensor, Epilogue, bool] | None,
) -> tuple[Routed, list[Tensor | None]]:
    grad_logits, ties = kernels.logit_gradient(grad, x, saved, spatial)
    norm_grads = []
    if normed:
        grad_logits, norm_grads = normed[0].backward(grad_logits, *normed[1:])
    grad_planes, partial = kernels.spatial_conv_gradient(x, saved, spatial, grad_logits)
    grad_bias = None if spatial.bias is None else grad_logits.sum().view(1)
    return Routed(grad_planes, ties), [partial.sum(0, keepdim=True), grad_bias, *norm_grads]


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
