"""Switchable atrous convolution (SAC), from Qiao et al., "DetectoRS" (2020).

The switch's 1×1 conv commutes with its mean, so it is taken in the pass that adds the context, and
only one channel is pooled. At inference on the CPU, the two convs blend in their own epilogues.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from agrikern.ops import norm_act, recompute
from agrikern.ops.activation import IDENTITY, Activation
from agrikern.ops.atrous import arguments, reference
from agrikern.ops.atrous.arguments import Atrous
from agrikern.ops.atrous.bound import BoundAtrous, SwitchableAtrousFunction
from agrikern.ops.conv.arguments import Geometry, Pair
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import as_read
from agrikern.ops.library import compilable
from agrikern.ops.norm import Norm, check_norm, norm_operands, with_operands
from agrikern.ops.norm_act.bound import BoundNorm
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.backend import needs_graph
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import cast, matmul_dtypes

OP = Op("atrous")


def switchable_atrous_conv(
    x: Tensor,
    weights: Atrous,
    norm: Norm | None = None,
    activation: Activation | str | None = None,
    *,
    stride: int | Pair = 1,
    padding: int | Pair = 1,
    dilation: int | Pair = 1,
    groups: int = 1,
) -> Tensor:
    """activation(norm(o + post_context(mean o))), where u = x + pre_context(mean x),
    S = switch(5×5 mean of u), and o = S · near(u) + (1 − S) · far(u) at three times the dilation.
    """
    geometry = Geometry.of(stride, padding, dilation, groups)
    if not isinstance(weights, Atrous):
        raise TypeError(f"weights must be an Atrous, got {type(weights).__name__}")
    check_norm(norm)
    return SwitchableAtrous(x, weights, geometry, norm, Activation.of(activation)).run()


@compilable
@dataclass
class SwitchableAtrous(Operation):
    name = OP.name

    x: Tensor
    weights: Atrous
    geometry: Geometry
    norm: Norm | None = None
    activation: Activation = IDENTITY
    returns_recipe: bool = False

    def operands(self) -> tuple[Any, ...]:
        return self.x, *self.weights.tensors, *norm_operands(self.norm)

    def reference(self, x: Tensor, *rest: Any) -> Tensor:
        weights = Atrous.of(*rest[: arguments.TENSORS])
        norm = with_operands(self.norm, *rest[arguments.TENSORS :])
        return reference.switchable_atrous_conv(x, weights, self.geometry, norm, self.activation)

    def check(self) -> None:
        shape = arguments.check(self.x, self.weights, self.geometry)
        if self.norm:
            self.norm.check(shape, self.x.device, matmul_dtypes(self.x)[0])

    def plan(self) -> Run | None:
        dtype = matmul_dtypes(self.x)[0]
        sample = cast(self.x, dtype)
        kernels = OP.kernels(sample)
        if kernels is None:
            return None
        spec, convert_x = as_read(self.x, dtype)
        in_one_pass = not needs_graph(*self.operands()) and not (
            self.norm and self.norm.uses_batch_statistics
        )
        bound = BoundAtrous(
            kernels, sample, spec, self.weights, self.geometry, trains=not in_one_pass
        )
        if in_one_pass:
            eps = self.norm.eps if self.norm else 0.0
            run: Run = partial(bound.infer, eps, self.activation)
        else:
            norm = None
            if self.norm or self.activation != IDENTITY:
                norm_kernels = norm_act.OP.kernels(sample)
                if norm_kernels is None:
                    return None
                norm = BoundNorm(norm_kernels, bound.out, self.norm, self.activation)
            offers = bool(
                norm and self.returns_recipe and recompute.is_worth_recomputing(bound.out)
            )
            apply = partial(direct_apply(SwitchableAtrousFunction), bound, norm)
            run = partial(_with_recipe, apply) if offers else partial(_alone, apply)
        to_dtype = partial(Tensor.to, dtype=dtype)
        filters = [None if f.weight.dtype is dtype else to_dtype for f in self.weights.filters]
        return converting(run, [convert_x, *filters])


def _with_recipe(apply: Run, *operands: Any) -> Any:
    y, _, recipe = apply(*operands)
    return y, recipe


def _alone(apply: Run, *operands: Any) -> Tensor:
    return apply(*operands)[0]
