"""SAC's kernels and convs, bound to one shape, and its autograd Function."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.atrous.arguments import TENSORS, Atrous, dilated
from agrikern.ops.atrous.saved import Switched
from agrikern.ops.autograd import Gradients, first_order, only_needed
from agrikern.ops.conv import dense
from agrikern.ops.conv.arguments import Filter, Geometry, Source, output_shape
from agrikern.ops.layout import channels_last
from agrikern.ops.norm import NO_EPILOGUE, SAVED, Epilogue
from agrikern.ops.norm_act.bound import BoundNorm
from agrikern.runtime.backend import without_autocast
from agrikern.runtime.maps import MapSpec


class BoundAtrous:
    def __init__(
        self,
        kernels: ModuleType,
        sample: Tensor,
        x: MapSpec,
        weights: Atrous,
        geometry: Geometry,
        trains: bool,
    ) -> None:
        weight = weights.filters[0].weight
        self.out = x.dense(output_shape([Source(sample)], weight, geometry))
        self.passes = kernels.BoundPasses(x, self.out, weight.shape[2:], geometry)

        sources = [(x.dense(), False)]
        filters = [f if f.weight.dtype is x.dtype else Filter(f.weight) for f in weights.filters]
        branches = list(zip(filters, (geometry, dilated(geometry)), strict=True))
        convs = dense.OP.kernels(
            sample, [Source(sample)], Filter(filters[0].weight), geometry, trains
        )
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

    def infer(self, eps: float, activation: Activation, x: Tensor, *rest: Any) -> Tensor:
        weights = Atrous.of(*rest[:TENSORS])
        gamma, beta, mean, var, _ = rest[TENSORS:]
        epilogue = Epilogue(mean, var, gamma, beta, eps, activation)
        with without_autocast(x):
            _, u, switch = self.passes.switched(x, weights)
            if self.blending:
                with_near, with_far = self.blending
                near = with_near([u], weights.near, NO_EPILOGUE, None, switch)
                o = with_far([u], weights.far, NO_EPILOGUE, near, 1 - switch)
                return self.passes.add_context_(o, weights.post_context, epilogue)[1]
            near = self.near.forward([u], weights.near, None)
            far = self.far.forward([u], weights.far, None)
            return self.passes.blend(near, far, switch, weights.post_context, epilogue)[1]


class SwitchableAtrousFunction(torch.autograd.Function):
    """Gives y, the norm's input z, and y's recipe. Without a norm or an activation, y is z."""

    @staticmethod
    def forward(ctx: Any, bound: BoundAtrous, norm: BoundNorm | None, x: Tensor, *rest: Any) -> Any:
        weights = Atrous.of(*rest[:TENSORS])
        with without_autocast(x):
            mean_x, u, switch = bound.passes.switched(x, weights)
            near = bound.near.forward([u], weights.near, None)
            far = bound.far.forward([u], weights.far, None)
            mean_o, z = bound.passes.blend(near, far, switch, weights.post_context, NO_EPILOGUE)
        kept = (mean_x, u, switch, near, far, mean_o, *rest[:TENSORS])
        ctx.bound = bound
        ctx.norm = norm
        ctx.set_materialize_grads(False)
        if norm is None:
            # The caller may change z in place, so an empty output is saved instead.
            link = z.new_empty(0)
            ctx.save_for_backward(link, *NO_EPILOGUE.saved, *kept)
            return z, link, None
        epilogue = norm.epilogue(z, *rest[TENSORS:])
        state = (z, *epilogue.saved)
        ctx.save_for_backward(*state, *kept)
        return norm.forward(z, epilogue, None, norm.new_output()), z, (norm.recompute, state)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor | None, *_: None) -> Gradients:
        if grad is None:
            return only_needed(ctx, ())
        bound: BoundAtrous = ctx.bound
        passes = bound.passes
        z, *state = saved[: 1 + SAVED]
        mean_x, u, switch, near, far, mean_o, *tensors = saved[1 + SAVED :]
        weights = Atrous.of(*tensors)
        needs_grad_near, needs_grad_far = ctx.needs_input_grad[3:5]
        u = channels_last(u)
        grad = channels_last(grad)
        grad_gamma = grad_beta = None
        if ctx.norm:
            grad, grad_gamma, grad_beta = ctx.norm.gradients(grad, z, *state)

        with without_autocast(grad):
            blend = passes.blend_gradients(grad, near, far, switch, mean_o, weights.post_context)
            del grad
            through_near, grad_near = bound.near.gradients(
                blend.near, u, weights.near, needs_grad_x=True, needs_grad_weight=needs_grad_near
            )
            through_far, grad_far = bound.far.gradients(
                blend.far,
                u,
                weights.far,
                needs_grad_x=blend.far_phases is None,
                needs_grad_weight=needs_grad_far,
            )
            if blend.far_phases is not None:
                through_far = passes.phases.input_gradient(blend.far_phases, weights.far)
            grad_switch = blend.switch
            grad_post = blend.post_context
            del blend
            grad_x, grad_pre, grad_switch_conv = passes.input_gradients(
                through_near, through_far, grad_switch, Switched(mean_x, u, switch), weights
            )
        grad_weights = Atrous(
            near=grad_near,
            far=grad_far,
            pre_context=grad_pre,
            switch=grad_switch_conv,
            post_context=grad_post,
        )
        return only_needed(ctx, (None, None, grad_x, *grad_weights.tensors, grad_gamma, grad_beta))
