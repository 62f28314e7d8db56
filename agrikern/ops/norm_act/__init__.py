"""Batch normalisation, activation and residual as one op. Backward needs only the input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any

import torch
from torch import Tensor

from agrikern.ops import recompute
from agrikern.ops.activation import IDENTITY, Activation
from agrikern.ops.autograd import Gradients, first_order, only_needed
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import as_read, channels_last, nchw_fallback_reason
from agrikern.ops.norm import SAVED, Norm, check_norm, norm_operands, with_operands
from agrikern.ops.norm_act import reference
from agrikern.ops.norm_act.bound import BoundNorm
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.backend import needs_graph, needs_reference
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import check_map, check_tensor

OP = Op("norm_act")


def batch_norm_act(
    x: Tensor,
    norm: Norm | None,
    activation: Activation | str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(norm(x)) + residual, for x of shape [B, C, H, W], in the layout of x."""
    check_norm(norm)
    if residual is not None and not needs_reference(x, residual):
        check_map("x", x)
        check_tensor("residual", residual, x.shape, x.device, (x.dtype,))
    return NormAct(x, norm, Activation.of(activation), residual).run()


def fits(residual: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a kernel can add this residual: there is none, or it is as the result is."""
    if residual is None:
        return True
    is_tensor = isinstance(residual, Tensor)
    return is_tensor and (residual.shape, residual.dtype, residual.device) == (shape, dtype, device)


def adding_afterwards(run: Run | None, position: int, combine: Callable[..., Tensor]) -> Run | None:
    """For a residual that broadcasts or promotes. `run` was planned without that operand."""
    if run is None:
        return None

    def then_add(*operands: Any) -> Tensor:
        y = run(*operands[:position], None, *operands[position + 1 :])
        return combine(y, operands[position])

    return then_add


@dataclass
class NormAct(Operation):
    name = OP.name
    saves_launches = False

    x: Tensor
    norm: Norm | None = None
    activation: Activation = IDENTITY
    residual: Tensor | None = None
    add: Callable[[Tensor, Tensor], Tensor] = add  # of the result and the residual
    recipe: Any = None  # of x
    returns_recipe: bool = False

    def operands(self) -> tuple[Any, ...]:
        return self.x, self.residual, *norm_operands(self.norm), self.recipe

    def reference(self, x: Any, residual: Any, *rest: Any) -> Tensor:
        *norm, _recipe = rest
        y = reference.batch_norm_act(x, with_operands(self.norm, *norm), self.activation, None)
        return y if residual is None else self.add(y, residual)

    def check(self) -> None:
        check_map("x", self.x)
        if self.norm:
            self.norm.check(self.x.shape, self.x.device, self.x.dtype)

    def plan(self) -> Run | None:
        x = self.x
        if not fits(self.residual, x.shape, x.dtype, x.device):
            return adding_afterwards(replace(self, residual=None).plan(), 1, self.add)
        trains = needs_graph(*self.operands())
        kernels = OP.kernels(x, unless=None if trains else nchw_fallback_reason(x))
        if kernels is None:
            return None
        z_spec, convert_z = as_read(x, x.dtype)
        residual_spec, convert_residual = as_read(self.residual, x.dtype)
        bound = BoundNorm(kernels, z_spec, self.norm, self.activation, residual_spec)

        def infer(z: Tensor, residual: Tensor | None, *rest: Any) -> Tensor:
            *norm, _recipe = rest
            return bound.forward(z, bound.epilogue(z, *norm), residual, bound.new_output())

        returns_recipe = self.returns_recipe and recompute.is_worth_recomputing(z_spec)
        run = partial(direct_apply(_NormAct), bound, returns_recipe) if trains else infer
        return converting(run, [convert_z, convert_residual])


class _NormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        bound: BoundNorm,
        returns_recipe: bool,
        z: Tensor,
        residual: Tensor | None,
        *rest: Any,
    ) -> Any:
        *norm, recipe = rest
        epilogue = bound.epilogue(z, *norm)
        y = bound.forward(z, epilogue, residual, bound.new_output())
        kept, packing = recompute.pack([z], [recipe])
        tensors = (*epilogue.saved, *kept)
        ctx.save_for_backward(*tensors)
        ctx.bound = bound
        ctx.packing = packing
        return (y, (partial(_recompute, bound, packing), tensors)) if returns_recipe else y

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor, *_: None) -> Gradients:
        (z,) = recompute.unpack(saved[SAVED:], ctx.packing)
        grad = channels_last(grad)
        grad_z, grad_gamma, grad_beta = ctx.bound.gradients(grad, z, *saved[:SAVED])
        return only_needed(ctx, (None, None, grad_z, grad, grad_gamma, grad_beta))


def _recompute(bound: BoundNorm, packing: recompute.Packing, *tensors: Any) -> Tensor:
    return bound.recompute(*recompute.unpack(tensors[SAVED:], packing), *tensors[:SAVED])
