"""SAC's kernels and convs, bound to one shape, and its autograd Function."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.atrous.arguments import POOL, TENSORS, Atrous, Pointwise, dilated
from agrikern.ops.atrous.reference import reflected
from agrikern.ops.autograd import Gradients, first_order, only_needed, with_strides_of
from agrikern.ops.conv import dense
from agrikern.ops.conv.arguments import Filter, Geometry, Source, output_shape
from agrikern.ops.layout import channels_last
from agrikern.ops.norm import NO_EPILOGUE, Epilogue
from agrikern.ops.norm_act.bound import BoundNorm
from agrikern.runtime.backend import without_autocast
from agrikern.runtime.maps import MapSpec, new_map


class _Switched(NamedTuple):
    mean: Tensor  # [B, C] of x
    u: Tensor
    switch: Tensor  # [B, 1, H′, W′]


def _pooling_matrix(size: int, stride: int, device: torch.device) -> Tensor:
    """[outputs, size]: the reflected mean along one axis."""
    rows = reflected(torch.eye(size, device=device, dtype=torch.float32), dim=0)
    return rows.unfold(0, POOL, stride).mean(2)


class BoundAtrous:
    """The small tensors are all fp32, also under autocast."""

    def __init__(
        self, kernels: ModuleType, sample: Tensor, x: MapSpec, weights: Atrous, geometry: Geometry
    ) -> None:
        self.kernels = kernels
        self.new_u = x.allocator()
        self.out = x.dense(output_shape([Source(sample)], weights.filters[0].weight, geometry))
        self.pool_rows = _pooling_matrix(x.shape[2], geometry.stride[0], x.device)
        self.pool_columns = _pooling_matrix(x.shape[3], geometry.stride[1], x.device).T

        sources = [(x.dense(), False)]
        filters = [f if f.weight.dtype is x.dtype else Filter(f.weight) for f in weights.filters]
        branches = list(zip(filters, (geometry, dilated(geometry)), strict=True))
        convs = dense.OP.kernels(sample, [Source(sample)], Filter(filters[0].weight), geometry)
        self.near, self.far = (
            dense.bound_conv(convs, sources, filter_, spacing, self.out)
            for filter_, spacing in branches
        )
        self.blending = None
        if convs and kernels.BLENDS_IN_CONV:
            self.blending = [
                convs.bind_forward(sources, *branch, residual, self.out)
                for branch, residual in zip(branches, (None, self.out), strict=True)
            ]

    def context(self, x: Tensor, conv: Pointwise) -> tuple[Tensor, Tensor]:
        """Each image's mean and the offset that it gives, both [B, C]."""
        mean = self.kernels.channel_sums(x, None).sum(1).div_(x.shape[2] * x.shape[3])
        return mean, torch.addmm(conv.bias.float(), mean, conv.weight.flatten(1).float().T)

    def switched(self, x: Tensor, weights: Atrous) -> _Switched:
        mean, offsets = self.context(x, weights.pre_context)
        u, projected = self.kernels.add_context(
            x, offsets, weights.switch.weight, None, NO_EPILOGUE, self.new_u()
        )
        switch = (self.pool_rows @ (projected @ self.pool_columns)).add_(weights.switch.bias)
        return _Switched(mean, u, switch.contiguous())

    def infer(self, eps: float, activation: Activation, x: Tensor, *rest: Any) -> Tensor:
        weights = Atrous.of(*rest[:TENSORS])
        gamma, beta, mean, var, _ = rest[TENSORS:]
        with without_autocast(x):
            _, u, switch = self.switched(x, weights)
            if self.blending:
                with_near, with_far = self.blending
                near = with_near([u], weights.near, NO_EPILOGUE, None, switch)
                o = with_far([u], weights.far, NO_EPILOGUE, near, 1 - switch)
            else:
                near = self.near.forward([u], weights.near, None)
                o = self.kernels.blend(near, self.far.forward([u], weights.far, None), switch)
            _, offsets = self.context(o, weights.post_context)
        epilogue = Epilogue(mean, var, gamma, beta, eps, activation)
        return self.kernels.add_context(o, offsets, None, None, epilogue, o)[0]

    def context_gradients(
        self,
        grad: Tensor,
        mean: Tensor,
        conv: Pointwise,
        direction: Tensor | None = None,
        grad_projected: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Of x and of the conv, for u = x + conv(mean x) and u's projection on any direction."""
        grad_offsets = self.kernels.channel_sums(grad, None).sum(1)
        if direction is not None and grad_projected is not None:
            grad_offsets.addcmul_(grad_projected.sum((2, 3)), direction.flatten())
        grad_weight = (grad_offsets.T @ mean).view(conv.weight.shape)
        spread = (grad_offsets @ conv.weight.flatten(1).float()).div_(grad.shape[2] * grad.shape[3])
        grad_x, _ = self.kernels.add_context(
            grad, spread, direction, grad_projected, NO_EPILOGUE, new_map(grad)
        )
        return grad_x, with_strides_of(conv.weight, grad_weight), grad_offsets.sum(0)


class SwitchableAtrousFunction(torch.autograd.Function):
    """Gives y, the norm's input z, and y's recipe. Without a norm or an activation, y is z."""

    @staticmethod
    def forward(ctx: Any, bound: BoundAtrous, norm: BoundNorm | None, x: Tensor, *rest: Any) -> Any:
        weights = Atrous.of(*rest[:TENSORS])
        with without_autocast(x):
            mean_x, u, switch = bound.switched(x, weights)
            near = bound.near.forward([u], weights.near, None)
            far = bound.far.forward([u], weights.far, None)
            o = bound.kernels.blend(near, far, switch)
            mean_o, offsets = bound.context(o, weights.post_context)
        z, _ = bound.kernels.add_context(o, offsets, None, None, NO_EPILOGUE, o)
        kept = (mean_x, u, switch, near, far, mean_o, *rest[:TENSORS])
        ctx.bound = bound
        ctx.norm = norm
        ctx.set_materialize_grads(False)
        if norm is None:
            # The caller may change z in place, so an empty output is saved instead.
            link = z.new_empty(0)
            ctx.save_for_backward(link, None, None, None, None, *kept)
            return z, link, None
        epilogue = norm.epilogue(z, *rest[TENSORS:])
        state = (z, *epilogue.tensors)
        ctx.save_for_backward(*state, *kept)
        return norm.forward(z, epilogue, None, norm.new_output()), z, (norm.recompute, state)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor | None, *_: None) -> Gradients:
        if grad is None:
            return only_needed(ctx, ())
        bound: BoundAtrous = ctx.bound
        kernels = bound.kernels
        z, mean, var, gamma, beta, mean_x, u, switch, near, far, mean_o, *tensors = saved
        weights = Atrous.of(*tensors)
        needs_grad_near, needs_grad_far = ctx.needs_input_grad[3:5]
        u = channels_last(u)
        grad = channels_last(grad)
        grad_gamma = grad_beta = None
        if ctx.norm:
            grad, grad_gamma, grad_beta = ctx.norm.gradients(grad, z, mean, var, gamma, beta)

        with without_autocast(grad):
            grad, *grad_post = bound.context_gradients(grad, mean_o, weights.post_context)
            grad_near, grad_far, grad_switch = kernels.blend_backward(grad, near, far, switch)
            del grad
            (grad_u,), grad_near_weight = bound.near.backward(
                grad_near, [u], weights.near, [True], needs_grad_near, None
            )
            (through_far,), grad_far_weight = bound.far.backward(
                grad_far, [u], weights.far, [True], needs_grad_far, None
            )
            grad_u = channels_last(grad_u.add_(through_far))  # type: ignore[union-attr, arg-type]
            del grad_near, grad_far, through_far

            direction = weights.switch.weight
            grad_projected = (bound.pool_rows.T @ (grad_switch @ bound.pool_columns.T)).contiguous()
            grad_direction = kernels.channel_sums(u, grad_projected).sum((0, 1))
            grad_x, *grad_pre = bound.context_gradients(
                grad_u, mean_x, weights.pre_context, direction, grad_projected
            )
        grad_weights = Atrous(
            near=grad_near_weight,  # type: ignore[arg-type]
            far=grad_far_weight,  # type: ignore[arg-type]
            pre_context=Pointwise(*grad_pre),
            switch=Pointwise(grad_direction.view(direction.shape), grad_switch.sum().view(1)),
            post_context=Pointwise(*grad_post),
        )
        return only_needed(ctx, (None, None, grad_x, *grad_weights.tensors, grad_gamma, grad_beta))
