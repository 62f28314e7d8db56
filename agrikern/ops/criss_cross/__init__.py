"""Criss-cross attention: one softmax over each pixel's row and column, with no attention map."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops.autograd import first_order, only_needed
from agrikern.ops.criss_cross import reference
from agrikern.ops.dispatch import GPU_DTYPES, Op
from agrikern.ops.layout import as_read, channels_last
from agrikern.ops.library import compilable
from agrikern.ops.norm_act.bound import as_planned
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.backend import needs_graph, needs_reference
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import (
    MapSpec,
    check_map,
    check_tensor,
    companion_dtypes,
    is_channels_last,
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
    return CrissCross((q, k, v), q.shape[1], gamma, residual).run()


@compilable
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

    def reference(self, gamma: Any, residual: Any, *maps: Tensor) -> Tensor:
        q, k, v = reference.split(maps, self.depth)
        return reference.criss_cross_attention(q, k, v, gamma, residual)

    @property
    def _channels(self) -> int:
        return sum(x.shape[1] for x in self.maps) - 2 * self.depth

    def check(self) -> None:
        first = self.maps[0]
        gamma = self.gamma
        check_map("q", first)
        if len(self.maps) == 3:
            q, k, v = self.maps
            check_map("v", v)
            check_tensor("k", k, q.shape, q.device, (q.dtype,))
            check_tensor("v", v, (len(q), v.shape[1], *q.shape[2:]), q.device, (q.dtype,))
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
        first = self.maps[0]
        specs, converters = zip(*(as_read(x, x.dtype) for x in self.maps), strict=True)
        added = dtype if self.residual is None else self.residual.dtype
        residual, convert_residual = as_read(self.residual, added)
        shape = (len(first), self._channels, *first.shape[2:])
        out = MapSpec(shape, dtype, first.device, stride=self._channels)
        trains = needs_graph(*self.operands())
        bound = kernels.BoundCrissCross(specs, depth, residual, out, keep=trains)

        def infer(gamma: Any, residual: Any, *maps: Tensor) -> Tensor:
            return bound.forward(maps, gamma, residual)[0]

        train = partial(direct_apply(_CrissCross), _Plan(bound, specs, added is first.dtype))
        return converting(train if trains else infer, [None, convert_residual, *converters])

    def keeps_channels_last(self) -> bool:
        return is_channels_last(self.maps[-1])


class _Plan(NamedTuple):
    bound: Any  # the BoundCrissCross of cpu.py or gpu.py
    maps: Sequence[MapSpec]
    is_residual_like_maps: bool  # in its dtype


class _CrissCross(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, gamma: Tensor | None, residual: Tensor | None, *maps: Tensor
    ) -> Tensor:
        y, attended, softmaxes = plan.bound.forward(maps, gamma, residual)
        ctx.save_for_backward(gamma, attended, softmaxes, *maps)
        ctx.plan = plan
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: _Plan = ctx.plan
        gamma, attended, softmaxes, *maps = saved
        grad = channels_last(grad)
        grad_gamma, narrow, grads = plan.bound.backward(
            grad, list(map(as_planned, maps, plan.maps)), gamma, channels_last(attended), softmaxes
        )
        grad_residual = narrow if plan.is_residual_like_maps else grad
        return only_needed(ctx, (None, grad_gamma, grad_residual, *grads))
