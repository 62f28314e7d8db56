"""NAM: x · σ(w ⊙ BN(x)). It runs on `norm_act`'s kernels, and at inference in a conv's epilogue."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops import recompute
from agrikern.ops.autograd import first_order, only_needed
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import as_read, channels_last, is_nchw_on_cpu, nchw_fallback_reason
from agrikern.ops.nam_gate import reference
from agrikern.ops.norm import Epilogue, Norm, norm_operands, with_operands
from agrikern.ops.norm_act.bound import as_planned
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.backend import needs_graph
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import MapSpec, check_map, widened

OP = Op("nam_gate")


def nam(x: Tensor, norm: Norm) -> Tensor:
    """x · σ(w ⊙ norm(x)), where w = |γ| / Σ|γ| takes no gradient, and is 0 if every γ is.

    A norm of one feature has its statistics over all the channels too: that is the spatial half.
    """
    if not isinstance(norm, Norm) or norm.weight is None or norm.bias is None:
        raise TypeError("norm must be a Norm with a weight and a bias, such as Norm.of(bn)")
    return Nam(x, norm).run()


def gate_table(gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    """The `gate` of an Epilogue."""
    return _table(reference.shares(gamma), gamma, beta, mean, var, eps)


def _table(
    shares: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    scale = shares * gamma * (widened(var) + eps).rsqrt()
    return torch.stack((widened(mean), scale, shares * beta))


@dataclass
class Nam(Operation):
    name = OP.name

    x: Tensor
    norm: Norm
    table: Tensor | None = None  # the norm's `gate_table`, where the caller has it
    recipe: Any = None  # of x
    returns_recipe: bool = False

    def operands(self) -> tuple[Any, ...]:
        return self.x, self.table, self.recipe, *norm_operands(self.norm)

    def reference(self, x: Tensor, table: Any, _: Any, *norm: Any) -> Tensor:
        if table is not None:
            return reference.apply_gate(x, table)
        return reference.nam(x, with_operands(self.norm, *norm))

    def check(self) -> None:
        x = self.x
        check_map("x", x)
        batch, channels, height, width = x.shape
        is_pooled = len(self.norm.weight) == 1  # type: ignore[arg-type]
        self.norm.check(
            (batch, 1, channels * height, width) if is_pooled else x.shape, x.device, x.dtype
        )

    def plan(self) -> Run | None:
        x = self.x
        trains = needs_graph(*self.operands())
        stays_nchw = not (trains or self.norm.uses_batch_statistics) and is_nchw_on_cpu(x)
        kernels = OP.kernels(x, unless=None if trains or stays_nchw else nchw_fallback_reason(x))
        if kernels is None:
            return None
        if stays_nchw:
            return partial(_infer_nchw, kernels, self.norm.eps)
        spec, convert = as_read(x, x.dtype)
        bound = _BoundNam(kernels, spec, self.norm)

        def infer(z: Tensor, table: Any, _: None, *norm: Any) -> Tensor:
            if table is not None:
                return bound.apply(z, table)
            return bound.forward(z, *bound.state(z, *norm))

        offers = self.returns_recipe and recompute.is_worth_recomputing(spec)
        return converting(
            partial(direct_apply(_Nam), bound, offers) if trains else infer, [convert]
        )


def _infer_nchw(
    kernels: ModuleType, eps: float, x: Tensor, table: Any, _: None, *norm: Any
) -> Tensor:
    gamma, beta, mean, var, _batches = norm
    table = gate_table(gamma, beta, mean, var, eps) if table is None else table
    return kernels.forward_nchw(x, table.expand(3, x.shape[1]))


class _BoundNam:
    def __init__(self, kernels: ModuleType, z: MapSpec, norm: Any) -> None:
        self.z = z
        self.settings: Any = with_operands(norm, None, None, None, None, None)
        self.from_batch = norm.uses_batch_statistics
        self.is_pooled = len(norm.weight) < z.shape[1]
        self.statistics = kernels.bind_statistics(z, momentum=0.0)
        self.backward = kernels.bind_backward(z, self.from_batch and not self.is_pooled, gated=True)
        self._finish = kernels.bind_forward(z, None, z.dense())
        self._new_output = z.allocator()

    def state(self, z: Tensor, *operands: Any) -> tuple[Tensor, ...]:
        """The shares, γ, β, and the mean and variance to use. Training tracks z's statistics."""
        gamma, beta, mean, var, _ = operands
        if self.from_batch:
            mean, var, unbiased_var = self.statistics(z, None, None, None).unbind()
            if self.is_pooled:
                var = (var + (mean - mean.mean()).square()).mean(0, keepdim=True)
                mean = mean.mean(0, keepdim=True)
                unbiased_var = var * (z.numel() / (z.numel() - 1))
            norm: Any = with_operands(self.settings, *operands)
            norm.track(mean, unbiased_var)
        return reference.shares(gamma), gamma, beta, mean, var

    def apply(self, z: Tensor, table: Tensor) -> Tensor:
        gate = table.expand(3, self.z.shape[1]).contiguous() if self.is_pooled else table
        return self._finish(z, Epilogue(gate=gate), None, self._new_output())

    def forward(self, z: Tensor, *state: Any) -> Tensor:
        return self.apply(z, _table(*state, eps=self.settings.eps))  # type: ignore[misc]

    def recompute(self, packing: recompute.Packing, *tensors: Any) -> Tensor:
        shares, gamma, beta, mean, var, *kept = tensors
        (z,) = recompute.unpack(kept, packing)
        return self.forward(as_planned(z, self.z), shares, gamma, beta, mean, var)


class _Nam(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, bound: _BoundNam, offers: bool, z: Tensor, table: None, recipe: Any, *norm: Any
    ) -> Any:
        state = bound.state(z, *norm)
        y = bound.forward(z, *state)
        kept, packing = recompute.pack([z], [recipe])
        ctx.save_for_backward(*state, *kept)
        ctx.bound = bound
        ctx.packing = packing
        return (y, (partial(bound.recompute, packing), (*state, *kept))) if offers else y

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        bound: _BoundNam = ctx.bound
        shares, gamma, beta, mean, var, *kept = saved
        z = channels_last(*recompute.unpack(kept, ctx.packing))
        eps = bound.settings.eps
        weight = shares * gamma
        vectors = [v.expand(z.shape[1]) for v in (mean, var, weight, shares * beta)]
        grad_z, sums = bound.backward(channels_last(grad), z, Epilogue(*vectors, eps))  # type: ignore[call-arg]
        if bound.is_pooled:
            sums = sums.sum(1, keepdim=True)
        if bound.is_pooled and bound.from_batch:
            # dz −= γ·rstd·(mean(g) + ẑ·mean(g·ẑ)), over every channel
            rstd = (var[0] + eps).rsqrt()
            moment, offset = sums[:, 0] * (weight[0] * rstd / z.numel())
            grad_z.addcmul_(z, moment * rstd, value=-1).add_(moment * rstd * mean[0] - offset)
        grad_gamma, grad_beta = (sums * shares).unbind()
        return only_needed(ctx, (None, None, grad_z, None, None, grad_gamma, grad_beta))
