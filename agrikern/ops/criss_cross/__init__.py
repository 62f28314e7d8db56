"""Criss-cross attention: one softmax over each pixel's row and column, with no attention map."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.autograd import first_order, only_needed
from agrikern.ops.criss_cross import reference
from agrikern.ops.dispatch import GPU_DTYPES, Op
from agrikern.ops.layout import as_read, channels_last
from agrikern.ops.layout import in_layout as in_layout
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.backend import needs_graph, needs_reference
from agrikern.runtime.internals import direct_apply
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
    if not needs_reference(q, k, v):
        check_map("q", q)
        check_map("v", v)
        check_tensor("k", k, q.shape, q.device, (q.dtype,))
        check_tensor("v", v, (len(q), v.shape[1], *q.shape[2:]), q.device, (q.dtype,))
    return CrissCross((q, k, v), q.shape[1], gamma, residual).run()


def _split(maps: Any, depth: int) -> tuple[Tensor, Tensor, Tensor]:
    return (
        maps
        if len(maps) == 3
        else maps[0].split_with_sizes((depth, depth, maps[0].shape[1] - 2 * depth), 1)
    )


@dataclass
class CrissCross(Operation):
    name = OP.name

    # q, k and v, or the three side by side from one projection, whose gradient is then one map too
    maps: tuple[Tensor, ...]
    depth: int
    gamma: Tensor | None
    residual: Tensor | None

    def operands(self) -> tuple[Any, ...]:
        return self.gamma, self.residual, *self.maps

    def reference(self, gamma: Any, residual: Any, *maps: Tensor) -> Tensor:  # type: ignore[override]
        return reference.criss_cross_attention(*_split(maps, self.depth), gamma, residual)

    @property
    def _channels(self) -> int:
        return sum(x.shape[1] for x in self.maps) - 2 * self.depth

    def check(self) -> None:
        first = self.maps[0]
        gamma = self.gamma
        check_map("q", first)
        if gamma is not None:
            shape: Any = gamma.shape if isinstance(gamma, Tensor) and gamma.numel() == 1 else (1,)
            check_tensor("gamma", gamma, shape, first.device, companion_dtypes(first.dtype))
        if self.residual is not None:
            shape = (len(first), self._channels, *first.shape[2:])
            check_tensor("residual", self.residual, shape, first.device, (first.dtype, *GPU_DTYPES))

    def plan(self) -> Run | None:
        depth = self.depth
        unless = None if depth and self._channels else "empty input"
        kernels = OP.kernels(self.maps[0], depth, unless=unless)
        if kernels is None:
            return None
        # PyTorch's promotion: an fp32 γ with a dimension makes a half-precision result fp32.
        dtype = self.maps[0].dtype
        for operand in (self.gamma, self.residual):
            if operand is not None and operand.ndim:
                dtype = torch.promote_types(dtype, operand.dtype)

        def infer(gamma: Any, residual: Any, *maps: Tensor) -> Tensor:
            return kernels.forward(*_split(maps, depth), gamma, residual, dtype, keep=False)[0]

        train = partial(direct_apply(_CrissCross), kernels, depth, dtype)
        converters = [
            None if x is None else as_read(x, x.dtype)[1] for x in (self.residual, *self.maps)
        ]
        return converting(train if needs_graph(*self.operands()) else infer, [None, *converters])

    def keeps_channels_last(self) -> bool:
        return is_channels_last(self.maps[-1])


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
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gamma, attended, softmaxes, *maps), grad = saved, channels_last(grad)
        # Each gets a sum from its row and one from its column, so they meet in fp32.
        grads = [new_map(attended, x.shape) for x in maps]
        inputs = grad, *_split(maps, ctx.depth), gamma, attended, softmaxes
        deltas = ctx.kernels.backward(*inputs, *_split(grads, ctx.depth))
        grad_gamma = None if gamma is None else deltas.sum().view(gamma.shape)
        return only_needed(ctx, (None, None, None, grad_gamma, grad, *grads))
