"""A weighted concatenation before a 1×1 conv: the weights go into the conv's columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.autograd import Gradients, first_order, only_needed
from agrikern.ops.bifpn import MAX_SOURCES, OP
from agrikern.ops.bifpn.reference import normalize
from agrikern.ops.on_weights import OnWeights
from agrikern.ops.operation import Run
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import matmul_dtypes


@dataclass
class ScaledFilter(OnWeights):
    """`filter`, with the columns that read maps[i] multiplied by ŵ[places[i]], or by 1 for None.

    Only the maps' widths are read. A GPU gives the result in the conv's dtype.
    """

    name = OP.name

    filter: Tensor
    weights: Tensor
    maps: Sequence[Tensor]
    places: Sequence[int | None]
    normalization: str
    eps: float

    def operands(self) -> tuple[Any, ...]:
        return self.filter, self.weights, *self.maps

    def reference(self, filter_: Tensor, weights: Tensor, *maps: Tensor) -> Tensor:  # type: ignore[override]
        shares = normalize(weights, self.normalization, self.eps).unbind()
        widths = [x.shape[1] for x in maps]
        if sum(widths) != filter_.shape[1]:
            return filter_  # for the conv to refuse
        parts = zip(filter_.split_with_sizes(widths, 1), self.places, strict=True)
        return torch.cat([part if i is None else part * shares[i] for part, i in parts], 1)

    def plan(self) -> Run | None:
        filter_ = self.filter
        widths = [x.shape[1] for x in self.maps]
        fits = (
            sum(widths) == filter_.shape[1]
            and len(self.weights) <= MAX_SOURCES
            and self.weights.device == filter_.device
        )
        dtype = matmul_dtypes(filter_)[0]
        kernels = self.gpu_kernels(dtype) if fits else None
        if kernels is None:
            return None
        shares = kernels.Shares(len(self.weights), self.normalization, self.eps)
        bound = kernels.BoundScaledFilter(filter_, dtype, widths, self.places, shares)
        apply = partial(direct_apply(_ScaleColumns), bound)
        return lambda filter_, weights, *_: apply(filter_, weights)


class _ScaleColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Any, filter_: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(filter_, weights)
        ctx.bound = bound
        return bound.forward(filter_, weights)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> Gradients:
        return only_needed(ctx, (None, *ctx.bound.backward(grad, *saved)))
