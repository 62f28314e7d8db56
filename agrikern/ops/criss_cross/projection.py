"""The convs of the queries, keys and values, as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.autograd import Gradients, first_order, only_needed
from agrikern.ops.criss_cross import OP
from agrikern.ops.on_weights import OnWeights
from agrikern.ops.operation import Run
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import matmul_dtypes


@dataclass
class Stacked(OnWeights):
    """Filters or biases end to end, each filled up with zeros to its number of `rows`.

    An absent bias is all zeros. A GPU gives a filter in the conv's dtype.
    """

    name = OP.name

    parts: Sequence[Tensor | None]
    rows: Sequence[int]

    def operands(self) -> tuple[Any, ...]:
        return tuple(part for part in self.parts if part is not None)

    def reference(self, *present: Tensor) -> Tensor:
        given = iter(present)
        pieces = []
        for part, rows in zip(self.parts, self.rows, strict=True):
            if part is not None:
                pieces.append(next(given))
                rows -= len(pieces[-1])
            if rows:
                pieces.append(present[0].new_zeros(rows, *present[0].shape[1:]))
        return torch.cat(pieces)

    def plan(self) -> Run | None:
        first, *others = self.operands()
        like = first.shape[1:], first.dtype, first.device
        fits = all((x.shape[1:], x.dtype, x.device) == like for x in others)
        dtype = matmul_dtypes(first)[0] if first.ndim > 1 else first.dtype
        kernels = self.gpu_kernels(dtype) if fits else None
        if kernels is None:
            return None
        return partial(direct_apply(_Stack), kernels.BoundStack(self.parts, self.rows, dtype))


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Any, *parts: Tensor) -> Tensor:
        ctx.bound = bound
        return bound.forward(parts)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> Gradients:
        return only_needed(ctx, (None, *ctx.bound.backward(grad)))
