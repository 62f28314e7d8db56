"""Criss-cross attention: one softmax over each pixel's row and column, with no attention map."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops.autograd import only_needed
from agrikern.ops.criss_cross import reference
from agrikern.ops.dispatch import GPU_DTYPES, Op
from agrikern.ops.layout import channels_last, in_layout
from agrikern.runtime.backend import needs_graph, needs_reference
from agrikern.runtime.maps import (
    check_map,
    check_tensor,
    companion_dtypes,
    is_channels_last,
    new_map,
)

OP = Op("criss_cross")


def criss_cross_attention(
    q: Tensor, k: Tensor, v: Tensor, gamma: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """γ · Σ softmax(q · k) · v + residual, over the H + W − 1 pixels in each one's row and column.

    q and k are [B, D, H, W], v is [B, C, H, W], and γ has one element. Logits are not scaled.
    """
    if needs_reference(q, k, v, gamma, residual):
        return reference.criss_cross_attention(q, k, v, gamma, residual)
    for name, x in (("q", q), ("v", v)):
        check_map(name, x)
    check_tensor("k", k, q.shape, q.device, (q.dtype,))
    check_tensor("v", v, (len(q), v.shape[1], *q.shape[2:]), q.device, (q.dtype,))
    return _attend((q, k, v), q.shape[1], gamma, residual)


def attend_projected(qkv: Tensor, depth: int, gamma: Tensor, residual: Tensor | None) -> Tensor:
    """The same for the output of one projection, whose gradient is then one map too."""
    if needs_reference(qkv, gamma, residual):
        return reference.criss_cross_attention(*_split((qkv,), depth), gamma, residual)
    return _attend((qkv,), depth, gamma, residual)


def _split(maps: Any, depth: int) -> tuple[Tensor, Tensor, Tensor]:
    return (
        maps if len(maps) == 3 else maps[0].split((depth, depth, maps[0].shape[1] - 2 * depth), 1)
    )


def _attend(
    maps: tuple[Tensor, ...], depth: int, gamma: Tensor | None, residual: Tensor | None
) -> Tensor:
    first, channels = maps[0], sum(x.shape[1] for x in maps) - 2 * depth
    if gamma is not None:
        shape: Any = gamma.shape if isinstance(gamma, Tensor) and gamma.numel() == 1 else (1,)
        check_tensor("gamma", gamma, shape, first.device, companion_dtypes(first.dtype))
    if residual is not None:
        shape, dtypes = (len(first), channels, *first.shape[2:]), (first.dtype, *GPU_DTYPES)
        check_tensor("residual", residual, shape, first.device, dtypes)
    kernels = OP.kernels(first, depth, unless=None if depth and channels else "empty input")
    if kernels is None:
        return reference.criss_cross_attention(*_split(maps, depth), gamma, residual)

    # PyTorch's promotion: an fp32 γ with a dimension makes a half-precision result fp32.
    dtype = (
        first.dtype
        if gamma is None or not gamma.ndim
        else torch.promote_types(first.dtype, gamma.dtype)
    )
    if residual is not None:
        dtype, residual = torch.promote_types(dtype, residual.dtype), channels_last(residual)
    sources = [channels_last(x) for x in maps]
    if needs_graph(gamma, residual, *sources):
        y = _CrissCross.apply(kernels, depth, dtype, gamma, residual, *sources)
    else:
        y, _, _ = kernels.forward(*_split(sources, depth), gamma, residual, dtype, keep=False)
    return in_layout(y, is_channels_last(maps[-1]))


class _CrissCross(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: ModuleType,
        depth: int,
        dtype: torch.dtype,
        gamma: Tensor | None,
        residual: Tensor | None,
        *maps: Tensor,
    ) -> Tensor:
        y, attended, softmaxes = kernels.forward(
            *_split(maps, depth), gamma, residual, dtype, keep=True
        )
        ctx.save_for_backward(gamma, attended, softmaxes, *maps)
        ctx.kernels, ctx.depth = kernels, depth
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gamma, attended, softmaxes, *maps), grad = ctx.saved_tensors, channels_last(grad)
        # Each gets a sum from its row and one from its column, so they meet in fp32.
        grads = [new_map(attended, x.shape) for x in maps]
        inputs = grad, *_split(maps, ctx.depth), gamma, attended, softmaxes
        deltas = ctx.kernels.backward(*inputs, *_split(grads, ctx.depth))
        grad_gamma = None if gamma is None else deltas.sum().view(gamma.shape)
        return only_needed(ctx, (None, None, None, grad_gamma, grad, *grads))
