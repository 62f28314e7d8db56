"""A conv, its norm, activation and residual as one autograd Function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops import recompute
from agrikern.ops.activation import IDENTITY
from agrikern.ops.autograd import Gradients, first_order, only_needed, with_strides_of
from agrikern.ops.conv.arguments import FIRST_MAP, ConvArguments, Geometry
from agrikern.ops.layout import channels_last
from agrikern.ops.norm import NO_EPILOGUE, SAVED, Epilogue, Parts
from agrikern.ops.norm_act.bound import BoundNorm, as_planned
from agrikern.ops.operation import Run
from agrikern.parity.case import Shape
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import MapSpec


def _channel_sums(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Autograd rounds them to the dtype."""
    return grad.sum((0, 2, 3), dtype=torch.float32)


@dataclass(frozen=True)
class BoundConv:
    """The conv alone."""

    sources: Sequence[MapSpec]
    z: MapSpec
    # (maps, weight, bias) → z, or with `parts`, z and its moments
    forward: Callable[..., Any]
    # (grad_z, maps, weight, needs_grad_maps, needs_grad_weight, direct, spent) → (grad_maps,
    # grad_weight). `direct` is the gradient that reaches a concatenated input past the conv.
    # `spent` marks the maps that nothing else will read, which their gradients may overwrite.
    backward: Callable[..., tuple[Sequence[Tensor | None], Tensor | None]]
    parts: Parts | None = None
    convert_gradient: Callable[[Tensor], Tensor] = channels_last  # from what autograd gives
    bias_gradient: Callable[[Tensor, torch.dtype], Tensor] = _channel_sums
    reads_any_layout: bool = False  # of its sources

    def gradients(
        self, grad: Tensor, x: Tensor, weight: Any, needs_grad_x: bool, needs_grad_weight: bool
    ) -> tuple[Any, Any]:
        """`backward` for one source, which stays whole."""
        (grad_x,), grad_weight = self.backward(
            grad, [x], weight, [needs_grad_x], needs_grad_weight, None, [False]
        )
        return grad_x, grad_weight


def backward_by_source(
    bind: Callable[..., Callable[..., Any]],
    sources: Sequence[tuple[MapSpec, bool]],
    filter_shape: Shape,
    geometry: Geometry,
) -> Callable[..., Any]:
    """A BoundConv's `backward`, from a function like `pytorch.bind_backward`."""
    upsampled = [upsample for _, upsample in sources]
    widths = [spec.shape[1] for spec, _ in sources]
    is_whole = upsampled == [False]
    out_channels, _, *kernel = filter_shape
    gradients = [
        bind(spec, (out_channels, spec.shape[1] // geometry.groups, *kernel), geometry)
        for spec, _ in sources
    ]

    def backward(
        grad: Tensor,
        maps: Sequence[Tensor],
        weight: Tensor,
        needs_grad_maps: Sequence[bool],
        needs_grad_weight: bool,
        direct: None,
        spent: Sequence[bool],
    ) -> tuple[Sequence[Tensor | None], Tensor | None]:
        # A 1×1 conv commutes with upsampling, whose gradient is a sum over each 2×2 square.
        coarse = F.avg_pool2d(grad, 2, divisor_override=1) if any(upsampled) else None
        columns = (weight,) if is_whole else weight.split_with_sizes(widths, 1)
        grad_maps = []
        grad_columns = []
        for i, x in enumerate(maps):
            grad_x, grad_weight = gradients[i](
                grad=coarse if upsampled[i] else grad,
                x=x,
                weight=columns[i],
                needs_grad_x=needs_grad_maps[i],
                needs_grad_weight=needs_grad_weight,
                is_spent=spent[i],
            )
            grad_maps.append(grad_x)
            grad_columns.append(grad_weight)
        is_split = needs_grad_weight and not is_whole
        return grad_maps, torch.cat(grad_columns, 1) if is_split else grad_weight

    return backward


class _WithInput:
    """Ghost's (x ‖ activation(norm(z))) + residual."""

    def __init__(
        self, kernels: ModuleType, x: MapSpec, residual: MapSpec | None, out: MapSpec
    ) -> None:
        self.x = x
        self.new_output = out.allocator()
        self.copy = kernels.bind_forward(x, residual and residual.half(), out.half())

    def forward(
        self, norm: BoundNorm, x: Tensor, z: Tensor, epilogue: Epilogue, residual: Tensor | None
    ) -> Tensor:
        out = self.new_output()
        left, right = out.detach().chunk(2, 1)
        added_left, added_right = (None, None) if residual is None else residual.chunk(2, 1)
        self.copy(x, NO_EPILOGUE, added_left, left)
        norm.forward(z, epilogue, added_right, right)
        return out

    def recompute(
        self, norm: BoundNorm, packing: recompute.Packing, z: Tensor, *rest: Any
    ) -> Tensor:
        (x,) = recompute.unpack(rest[SAVED:], packing)
        epilogue = norm.restored(*rest[:SAVED])
        return self.forward(norm, as_planned(x, self.x), as_planned(z, norm.z), epilogue, None)


@dataclass(frozen=True)
class _Plan:
    conv: BoundConv
    norm: BoundNorm | None  # None where nothing follows the conv
    with_input: _WithInput | None
    returns_recipe: bool


def plan_in_two_passes(
    conv: BoundConv, kernels: ModuleType | None, call: ConvArguments, residual: MapSpec | None
) -> Run:
    """For batch statistics or gradients. `kernels` are the norm's, or None if nothing follows."""
    batch, channels, height, width = conv.z.shape
    norm = None
    with_input = None
    if kernels and call.concat_with_input:
        out = conv.z.dense((batch, 2 * channels, height, width))
        half_residual = residual and residual.half()
        norm = BoundNorm(
            kernels, conv.z, call.norm, call.activation, half_residual, out.half(), conv.parts
        )
        with_input = _WithInput(kernels, conv.sources[0], residual, out)
    elif kernels:
        norm = BoundNorm(
            kernels,
            conv.z,
            call.norm,
            call.activation,
            residual,
            parts=conv.parts,
            owns_gradient=call.owns_gradient,
        )
    returns_recipe = bool(norm and call.returns_recipe and recompute.is_worth_recomputing(conv.z))
    plan = _Plan(conv, norm, with_input, returns_recipe)
    apply = direct_apply(_ConvNormAct)

    def run(*operands: Any) -> Any:
        y, _, recipe = apply(plan, *operands)
        return (y, recipe) if returns_recipe else y

    return run


def has_second_pass(call: ConvArguments) -> bool:
    is_finished = call.norm is None and call.activation == IDENTITY and call.residual is None
    return call.concat_with_input or not is_finished


class _ConvNormAct(torch.autograd.Function):
    """Gives y, z and y's recipe. z is an output so that those who save it stay linked to here."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: _Plan,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        gate: None,
        gamma: Tensor | None,
        beta: Tensor | None,
        mean: Tensor | None,
        var: Tensor | None,
        batches: Tensor | None,
        *maps_and_recipes: Any,
    ) -> tuple[Tensor, Tensor | None, recompute.Recipe | None]:
        count = len(plan.conv.sources)
        maps = maps_and_recipes[:count]
        result = plan.conv.forward(maps, weight, bias)
        z, moments = result if plan.conv.parts else (result, None)
        kept, packing = recompute.pack(maps, maps_and_recipes[count:])
        ctx.plan = plan
        ctx.packing = packing
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.set_materialize_grads(False)
        norm = plan.norm
        if norm is None:
            ctx.save_for_backward(weight, None, *NO_EPILOGUE.saved, *kept)
            return z, None, None

        epilogue = norm.epilogue(z, gamma, beta, mean, var, batches, moments)
        state = (z, *epilogue.saved)
        ctx.save_for_backward(weight, *state, *kept)
        if plan.with_input is None:
            y = norm.forward(z, epilogue, residual, norm.new_output())
            return y, z, (norm.recompute, state)
        with_input = plan.with_input
        y = with_input.forward(norm, maps[0], z, epilogue, residual)
        return y, z, (lambda *saved: with_input.recompute(norm, packing, *saved), (*state, *kept))

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor | None, *_: None) -> Gradients:
        if grad is None:
            return only_needed(ctx, ())
        plan: _Plan = ctx.plan
        weight, z, *kept = saved
        _plan, *needs = ctx.needs_input_grad
        needs_grad_weight, needs_grad_bias, *_others = needs
        needs_grad_maps = needs[FIRST_MAP : FIRST_MAP + len(plan.conv.sources)]

        grad = plan.conv.convert_gradient(grad)
        direct, grad_z = grad.chunk(2, 1) if plan.with_input else (None, grad)
        grad_gamma = grad_beta = None
        if plan.norm:
            grad_z, grad_gamma, grad_beta = plan.norm.gradients(grad_z, z, *kept[:SAVED])
        maps = recompute.unpack(kept[SAVED:], ctx.packing)
        if not plan.conv.reads_any_layout:
            maps = list(map(channels_last, maps))
        spent = recompute.are_recomputed(ctx.packing)
        grad_maps, grad_weight = plan.conv.backward(
            grad_z, maps, weight, needs_grad_maps, needs_grad_weight, direct, spent
        )
        if grad_weight is not None:
            grad_weight = with_strides_of(weight, grad_weight)
        grad_bias = plan.conv.bias_gradient(grad_z, ctx.bias_dtype) if needs_grad_bias else None
        grad_norm = (grad_gamma, grad_beta, None, None, None)
        return only_needed(ctx, (None, grad_weight, grad_bias, grad, None, *grad_norm, *grad_maps))
