"""SAC's two filters, from its weight and `weight_diff`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.atrous.reference import standardize
from agrikern.ops.autograd import Gradients, first_order, only_needed
from agrikern.ops.on_weights import OnWeights
from agrikern.ops.operation import Run
from agrikern.runtime.backend import needs_graph
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import matmul_dtypes


@dataclass
class StandardizedFilters(OnWeights):
    """near = standardize(weight, γ, β), and far = near + difference.

    A GPU makes both in one launch, channels-last and in the conv's dtype.
    """

    name = "atrous"

    weight: Tensor
    difference: Tensor
    gamma: Tensor
    beta: Tensor

    def operands(self) -> tuple[Any, ...]:
        return self.weight, self.difference, self.gamma, self.beta

    def reference(  # type: ignore[override]
        self, weight: Tensor, difference: Tensor, gamma: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        near = standardize(weight, gamma, beta).to(weight.dtype)
        return near, near + difference

    def plan(self) -> Run | None:
        weight = self.weight
        like = weight.shape, weight.dtype, weight.device
        difference = self.difference
        fits = (
            (difference.shape, difference.dtype, difference.device) == like
            and weight.numel() > len(weight)
            and not needs_graph(self.gamma, self.beta)
            and all(
                (vector.shape, vector.device) == ((len(weight), 1, 1, 1), weight.device)
                for vector in (self.gamma, self.beta)
            )
        )
        dtype = matmul_dtypes(weight)[0]
        kernels = self.gpu_kernels(dtype) if fits else None
        if kernels is None:
            return None
        return partial(direct_apply(_Standardize), kernels.BoundFilters(weight, dtype))


class _Standardize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, bound: Any, weight: Tensor, difference: Tensor, gamma: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        near, far, moments = bound.forward(weight, difference, gamma, beta)
        ctx.save_for_backward(weight, gamma, moments)
        ctx.bound = bound
        return near, far

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad_near: Tensor, grad_far: Tensor) -> Gradients:
        return only_needed(ctx, (None, *ctx.bound.backward(grad_near, grad_far, *saved)))
