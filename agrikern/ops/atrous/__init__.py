"""Switchable atrous convolution (SAC).

The switch's 1×1 conv commutes with its mean, so it is taken in the pass that adds the context, and
only one channel is pooled. At inference on the CPU, the two convs blend in their own epilogues.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops import conv
from agrikern.ops.activation import IDENTITY, Activation
from agrikern.ops.atrous import arguments, reference
from agrikern.ops.atrous.arguments import Atrous, Pointwise, dilated
from agrikern.ops.autograd import only_needed
from agrikern.ops.conv.arguments import Geometry, Pair, Source
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import channels_last, in_layout
from agrikern.ops.norm import Epilogue, Norm, check_norm, inference_epilogue
from agrikern.ops.norm_act import batch_norm_act
from agrikern.runtime.backend import needs_graph, needs_reference, without_autocast
from agrikern.runtime.maps import cast, is_channels_last, matmul_dtypes, new_map

OP = Op("atrous")


def switchable_atrous_conv(
    x: Tensor,
    weights: Atrous,
    norm: Norm | None = None,
    activation: Activation | str | None = None,
    *,
    stride: int | Pair = 1,
    padding: int | Pair = 1,
    dilation: int | Pair = 1,
    groups: int = 1,
) -> Tensor:
    """activation(norm(o + post_context(mean o))), where u = x + pre_context(mean x),
    S = switch(5×5 mean of u), and o = S · near(u) + (1 − S) · far(u) at three times the dilation.
    """
    geometry, activation = Geometry.of(stride, padding, dilation, groups), Activation.of(activation)
    if not isinstance(weights, Atrous):
        raise TypeError(f"weights must be an Atrous, got {type(weights).__name__}")
    check_norm(norm)
    tensors = x, *weights.tensors, *(norm.tensors if norm else ())
    if needs_reference(*tensors):
        return reference.switchable_atrous_conv(x, weights, geometry, norm, activation)
    shape = arguments.check(x, weights, geometry)
    source = cast(x, matmul_dtypes(x)[0])
    if norm:
        norm.check(shape, x.device, source.dtype)
    kernels = OP.kernels(source)
    if kernels is None:
        return reference.switchable_atrous_conv(x, weights, geometry, norm, activation)

    u, projected = _Context.apply(
        kernels, channels_last(source), *weights.pre_context, weights.switch.weight
    )
    switch = (reference.local_mean(projected, geometry.stride) + weights.switch.bias).contiguous()
    training = needs_graph(*tensors)
    o = _blend(kernels, u, weights, geometry, switch, training)
    if training or (norm and norm.uses_batch_statistics):
        y, _ = _Context.apply(kernels, o, *weights.post_context, None)
        y = batch_norm_act(y, norm, activation) if norm or activation != IDENTITY else y
    else:
        _, offsets = _context_of(kernels, o, weights.post_context)
        y, _ = kernels.add_context(
            o, offsets, None, None, inference_epilogue(None, norm, activation), o
        )
    return in_layout(y, is_channels_last(x))


def _blend(
    kernels: ModuleType,
    u: Tensor,
    weights: Atrous,
    geometry: Geometry,
    switch: Tensor,
    training: bool,
) -> Tensor:
    sources, branches = (
        [Source(u)],
        list(zip(weights.filters, (geometry, dilated(geometry)), strict=True)),
    )
    convs = (
        None
        if training or not kernels.BLENDS_IN_CONV
        else conv.OP.kernels(u, sources, branches[0][0], geometry)
    )
    if convs:
        near = convs.forward(sources, *branches[0], Epilogue(), None, gains=switch)
        return convs.forward(sources, *branches[1], Epilogue(), near, gains=1 - switch)
    outputs = [
        channels_last(conv.convolve(sources, f, None, g, None, IDENTITY, None)) for f, g in branches
    ]
    return _Blend.apply(kernels, *outputs, switch)


def _context_of(kernels: ModuleType, x: Tensor, context: Pointwise) -> tuple[Tensor, Tensor]:
    """Each image's mean and the offset that it gives, both [B, C] in fp32."""
    mean = kernels.channel_sums(x, None).sum(1) / (x.shape[2] * x.shape[3])
    with without_autocast(x):
        return mean, torch.addmm(context.bias.float(), mean, context.weight.flatten(1).float().T)


class _Context(torch.autograd.Function):
    """u = x + context(mean x), and u's projection on a direction, [B, 1, H, W] in fp32."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: ModuleType,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        direction: Tensor | None,
    ) -> Any:
        mean, offsets = _context_of(kernels, x, Pointwise(weight, bias))
        u, projected = kernels.add_context(x, offsets, direction, None, Epilogue(), new_map(x))
        # The convs keep u anyway, and never change it.
        ctx.save_for_backward(None if direction is None else u, mean, weight, direction)
        ctx.kernels = kernels
        return u, projected

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad: Tensor, grad_projected: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (u, mean, weight, direction), kernels, grad = (
            ctx.saved_tensors,
            ctx.kernels,
            channels_last(grad),
        )
        grad_offsets, grad_direction = kernels.channel_sums(grad, None).sum(1), None
        if grad_projected is not None:
            grad_projected = grad_projected.contiguous()
            grad_offsets += grad_projected.sum((2, 3)) * direction.flatten()
            grad_direction = (
                kernels.channel_sums(u, grad_projected).sum((0, 1)).view(direction.shape)
            )
        with without_autocast(grad):
            grad_weight = (grad_offsets.T @ mean).view(weight.shape)
            spread = grad_offsets @ weight.flatten(1).float() / (grad.shape[2] * grad.shape[3])
        grad_x, _ = kernels.add_context(
            grad, spread, direction, grad_projected, Epilogue(), new_map(grad)
        )
        return only_needed(ctx, (None, grad_x, grad_weight, grad_offsets.sum(0), grad_direction))


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, near: Tensor, far: Tensor, switch: Tensor) -> Tensor:
        ctx.save_for_backward(near, far, switch)
        ctx.kernels = kernels
        return kernels.blend(near, far, switch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.blend_backward(channels_last(grad), *ctx.saved_tensors)
