"""NAM: x · σ(w ⊙ BN(x)). It runs on `norm_act`'s kernels, and at inference in a conv's epilogue."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops.autograd import only_needed
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import channels_last, conversion_loses, in_layout
from agrikern.ops.norm import Epilogue, Norm
from agrikern.ops.norm_gate import reference
from agrikern.ops.rebuild import hold, is_rebuilding, offer
from agrikern.runtime.backend import needs_graph, needs_reference
from agrikern.runtime.maps import check_map, is_channels_last, new_map, widened

OP = Op("norm_gate")


def nam(x: Tensor, norm: Norm) -> Tensor:
    """x · σ(w ⊙ norm(x)), where w = |γ| / Σ|γ| takes no gradient, and is 0 if every γ is.

    A norm of one feature has its statistics over all the channels too: that is the spatial half.
    """
    if not isinstance(norm, Norm) or norm.weight is None or norm.bias is None:
        raise TypeError("norm must be a Norm with a weight and a bias, such as Norm.of(bn)")
    if needs_reference(x, *norm.tensors):
        return reference.nam(x, norm)
    check_map("x", x)
    batch, channels, height, width = x.shape
    pooled = len(norm.weight) == 1
    norm.check((batch, 1, channels * height, width) if pooled else x.shape, x.device, x.dtype)
    inference = not needs_graph(x, *norm.tensors)
    kernels = OP.kernels(x, unless=conversion_loses(x) if inference else None)
    if kernels is None:
        return reference.nam(x, norm)

    z, mean, var = channels_last(x), norm.running_mean, norm.running_var
    if norm.uses_batch_statistics:
        mean, var, unbiased_var = kernels.statistics(z.detach())
        if pooled:
            var = (var + (mean - mean.mean()).square()).mean(0, keepdim=True)
            mean, unbiased_var = mean.mean(0, keepdim=True), var * (z.numel() / (z.numel() - 1))
        norm.track(mean, unbiased_var)
    norm = reference.weighted(norm)._replace(
        running_mean=mean, running_var=var, training=norm.uses_batch_statistics
    )
    y = _forward(kernels, z, norm) if inference else _Nam.apply(kernels, z, *norm[:7])
    if not inference and is_rebuilding():
        kept = hold(z)
        offer(y, lambda: _forward(kernels, kept(), norm))
    return in_layout(y, is_channels_last(x))


def gate_map(x: Tensor, table: Tensor) -> Tensor:
    """NAM at inference, of a channels-last map, from the table that `freeze` has made."""
    fits = table.shape[1] == x.shape[1] and table.device == x.device and not needs_reference(x)
    kernels = OP.kernels(x) if fits else None
    return (
        kernels.forward(x, Epilogue(gate=table), None, new_map(x))
        if kernels
        else reference.apply_gate(x, table)
    )


def gate_table(norm: Any) -> Tensor:
    """The `gate` of an Epilogue, from a norm that is already weighted."""
    scale = norm.weight * (widened(norm.running_var) + norm.eps).rsqrt()
    return torch.stack((widened(norm.running_mean), scale, norm.bias))


def _forward(kernels: ModuleType, z: Tensor, norm: Norm) -> Tensor:
    gate = gate_table(norm).expand(3, z.shape[1]).contiguous()
    return kernels.forward(z, Epilogue(gate=gate), None, new_map(z))


class _Nam(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, z: Tensor, *fields: Any) -> Tensor:
        norm = Norm(*fields)
        ctx.save_for_backward(z, *norm.tensors)
        ctx.kernels, ctx.eps, ctx.from_batch = kernels, norm.eps, norm.training
        return _forward(kernels, z, norm)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, *tensors = ctx.saved_tensors
        weight, bias, mean, var = (tensor.expand(z.shape[1]) for tensor in tensors)
        epilogue, pooled = Epilogue(mean, var, weight, bias, ctx.eps), len(tensors[0]) < z.shape[1]
        grad_z, sums = ctx.kernels.backward(
            channels_last(grad), z, epilogue, ctx.from_batch and not pooled
        )
        if pooled:
            sums = sums.sum(1, keepdim=True)
        if pooled and ctx.from_batch:  # dz −= γ·rstd·(mean(g) + ẑ·mean(g·ẑ)), over every channel
            rstd = (var[0] + ctx.eps).rsqrt()
            of_weight, of_bias = sums[:, 0] * (weight[0] * rstd / z.numel())
            grad_z.addcmul_(z, of_weight * rstd, value=-1).add_(
                of_weight * rstd * mean[0] - of_bias
            )
        return only_needed(ctx, (None, grad_z, *sums))
