"""Batch normalisation, activation and residual as one op. Backward needs only the input."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops.activation import Activation
from agrikern.ops.autograd import only_needed
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import channels_last, conversion_loses, in_layout
from agrikern.ops.norm import UNTRACKED, Epilogue, Norm, check_norm
from agrikern.ops.norm_act import reference
from agrikern.ops.rebuild import hold, is_rebuilding, offer
from agrikern.runtime.backend import needs_graph, needs_reference
from agrikern.runtime.maps import check_map, check_tensor, is_channels_last, new_map

OP = Op("norm_act")


def batch_norm_act(
    x: Tensor,
    norm: Norm | None,
    activation: Activation | str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(norm(x)) + residual, for x of shape [B, C, H, W], in the layout of x."""
    activation = Activation.of(activation)
    check_norm(norm)
    if needs_reference(x, residual, *(norm.tensors if norm else ())):
        return reference.batch_norm_act(x, norm, activation, residual)
    check_map("x", x)
    if residual is not None:
        check_tensor("residual", residual, x.shape, x.device, (x.dtype,))
    if norm:
        norm.check(x.shape, x.device, x.dtype)
    return normalize(x, norm, activation, residual)


def normalize(
    x: Tensor, norm: Norm | None, activation: Activation, residual: Tensor | None
) -> Tensor:
    """`batch_norm_act`, of plain tensors that were checked."""
    inference = not needs_graph(x, residual, *(norm.tensors if norm else ()))
    kernels = OP.kernels(x, unless=conversion_loses(x) if inference else None)
    if kernels is None:
        return reference.batch_norm_act(x, norm, activation, residual)

    z = channels_last(x)
    residual = None if residual is None else channels_last(residual)
    if inference:
        y = kernels.forward(z, prepare(kernels, z, norm, activation)[0], residual, new_map(z))
    else:
        y = train(kernels, z, norm, activation, residual)
    return in_layout(y, is_channels_last(x))


def train(
    kernels: ModuleType,
    z: Tensor,
    norm: Norm | None,
    activation: Activation,
    residual: Tensor | None,
) -> Tensor:
    """`normalize` with gradients, of channels-last maps."""
    epilogue, from_batch = prepare(kernels, z, norm, activation)
    plan = kernels, epilogue, from_batch
    y = _BatchNormAct.apply(z, residual, epilogue.weight, epilogue.bias, plan)
    if residual is None and is_rebuilding():
        kept = hold(z)
        offer(y, lambda: kernels.forward(z := kept(), epilogue, None, new_map(z)))
    return y


def prepare(
    kernels: ModuleType, z: Tensor, norm: Norm | None, activation: Activation
) -> tuple[Epilogue, bool]:
    """The epilogue for z, and whether it holds z's own statistics. Updates the running ones."""
    if norm is None:
        return Epilogue(activation=activation), False
    if not norm.uses_batch_statistics:
        return norm.epilogue(activation), False
    tracking = norm.tracking()
    mean, var, unbiased_var = kernels.statistics(z.detach(), tracking).unbind()
    if tracking is UNTRACKED:
        norm.track(mean, unbiased_var)
    return Epilogue(mean, var, norm.weight, norm.bias, norm.eps, activation), True


class _BatchNormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        plan: tuple[ModuleType, Epilogue, bool],
    ) -> Tensor:
        kernels, epilogue, from_batch = ctx.plan = plan
        # A batch's own statistics are out of the caller's reach, so they need no check for changes.
        ctx.save_for_backward(z, weight, bias, *(() if from_batch else epilogue[:2]))
        return kernels.forward(z, epilogue, residual, new_map(z))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (z, weight, bias, *running), (kernels, epilogue, from_batch) = ctx.saved_tensors, ctx.plan
        (mean, var), grad = running or epilogue[:2], channels_last(grad)
        epilogue = Epilogue(mean, var, weight, bias, epilogue.eps, epilogue.activation)
        grad_z, sums = kernels.backward(grad, z, epilogue, from_batch)
        return only_needed(ctx, (grad_z, grad, *sums.unbind()))
