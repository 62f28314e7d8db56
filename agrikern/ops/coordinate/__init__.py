"""Coordinate attention (Hou et al., 2021): two reads of the input and one write.

The half-gated map is never stored. All between the two passes is a few rows of fp32 an image.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops import norm_act
from agrikern.ops.activation import Activation
from agrikern.ops.autograd import Gradients, first_order, only_needed
from agrikern.ops.coordinate import arguments, reference
from agrikern.ops.coordinate.arguments import CoordinateGate, Strips
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import as_read, channels_last, is_nchw_on_cpu, nchw_fallback_reason
from agrikern.ops.norm import SAVED, Epilogue, check_norm, norm_operands
from agrikern.ops.norm_act.bound import BoundNorm, as_planned
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.backend import needs_graph
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import MapSpec

OP = Op("coordinate")


def coordinate_attention(x: Tensor, gate: CoordinateGate) -> Tensor:
    """x · a_row · a_column, with a gate for each row and each column of each channel."""
    if not isinstance(gate, CoordinateGate):
        raise TypeError(f"gate must be a CoordinateGate, got {type(gate).__name__}")
    check_norm(gate.norm)
    return CoordinateAttention(x, gate._replace(activation=Activation.of(gate.activation))).run()


@dataclass
class CoordinateAttention(Operation):
    name = OP.name

    x: Tensor
    gate: CoordinateGate

    def operands(self) -> tuple[Any, ...]:
        return self.x, *self.gate.operands

    def reference(self, x: Tensor, *weights: Any) -> Tensor:
        return reference.coordinate_attention(x, self.gate.with_operands(*weights))

    def check(self) -> None:
        arguments.check(self.x, self.gate)

    def plan(self) -> Run | None:
        x = self.x
        gate = self.gate
        trains = needs_graph(*self.operands())
        stays_nchw = not trains and is_nchw_on_cpu(x)
        # With two conversions, inference makes seven passes over the map where PyTorch makes six.
        kernels = OP.kernels(x, unless=None if trains or stays_nchw else nchw_fallback_reason(x))
        norm_kernels = kernels and norm_act.OP.kernels(x.new_empty(1, dtype=torch.float32))
        if kernels is None or norm_kernels is None:
            return None
        batch, _, height, width = x.shape
        channels = len(gate.squeeze)
        shape = (1, channels, batch * (height + width), 1)
        hidden = MapSpec(shape, torch.float32, x.device, stride=channels)
        spec, convert = as_read(x, x.dtype)
        bind = kernels.BoundNchw if stays_nchw else kernels.BoundCoordinates
        plan = _Plan(
            bound=bind(spec, hidden),
            norm=BoundNorm(norm_kernels, hidden, gate.norm, gate.activation),
            x=spec,
            settings=gate.with_operands(*[None] * len(gate.operands)),
        )
        run = partial(direct_apply(_Coordinates), plan) if trains else plan.infer
        return run if stays_nchw else converting(run, [convert])


class _Forward(NamedTuple):
    out: Tensor
    strips: Strips
    squeezed: Tensor  # the norm's input
    epilogue: Epilogue


class _Plan(NamedTuple):
    bound: Any  # the BoundCoordinates of cpu.py or gpu.py
    norm: BoundNorm
    x: MapSpec
    settings: CoordinateGate

    def forward(self, x: Tensor, gate: CoordinateGate) -> _Forward:
        means, squeezed = self.bound.squeeze(x, gate)
        epilogue = self.norm.epilogue(squeezed, *norm_operands(gate.norm))
        hidden = self.norm.forward(squeezed, epilogue, None, self.norm.new_output())
        out, gates = self.bound.apply(x, hidden, gate)
        return _Forward(out, Strips(means=means, hidden=hidden, gates=gates), squeezed, epilogue)

    def infer(self, x: Tensor, *weights: Any) -> Tensor:
        return self.forward(x, self.settings.with_operands(*weights)).out


class _Coordinates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, *weights: Any) -> Tensor:
        gate = plan.settings.with_operands(*weights)
        result = plan.forward(x, gate)
        ctx.save_for_backward(x, *result.epilogue.saved, *gate.tensors)
        ctx.plan = plan
        ctx.strips = result.strips
        ctx.squeezed = result.squeezed
        return result.out

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> Gradients:
        plan: _Plan = ctx.plan
        strips: Strips = ctx.strips
        x, *tensors = saved
        gate = plan.settings.with_operands(*tensors[SAVED:], *norm_operands(None))
        grad = channels_last(grad)
        grad_logits, grad_hidden = plan.bound.gate_gradients(
            grad, as_planned(x, plan.x), strips.gates, gate
        )
        grad_squeezed, *norm_grads = plan.norm.gradients(
            grad_hidden, ctx.squeezed, *tensors[:SAVED]
        )
        grad_x = None
        if ctx.needs_input_grad[1]:
            grad_x = plan.bound.input_gradient(grad, strips.gates, grad_squeezed, gate)
        conv_grads = plan.bound.conv_gradients(strips, grad_squeezed, grad_logits, gate)
        return only_needed(ctx, (None, grad_x, *conv_grads.tensors, *norm_grads))
