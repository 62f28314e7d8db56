"""gnconv's step: a depthwise conv times a gate. The conv's output is neither written nor kept."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops.autograd import only_needed
from agrikern.ops.depthwise import OP, check_arguments, reference
from agrikern.ops.layout import channels_last, in_layout
from agrikern.ops.norm import Epilogue
from agrikern.runtime.backend import needs_reference
from agrikern.runtime.maps import cast, check_tensor, is_channels_last, new_map


def gated_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor) -> Tensor:
    """gate ⊙ (depthwise conv of x), padded by half its size. `weight` is [C, 1, k, k]."""
    if needs_reference(x, weight, bias, gate):
        return reference.gated_depthwise(x, weight, bias, gate)
    dtype, shape = check_arguments(x, weight, bias, None, None, 1, False)
    check_tensor("gate", gate, shape, x.device, (dtype,))
    source = cast(x, dtype)
    if (kernels := OP.kernels(source)) is None:
        return reference.gated_depthwise(x, weight, bias, gate)
    y = _GatedDepthwise.apply(kernels, channels_last(source), weight, bias, channels_last(gate))
    return in_layout(y, is_channels_last(gate))


def _product(
    kernels: ModuleType, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor
) -> Tensor:
    kernels.forward(x, weight, 1, Epilogue(bias=bias, multiplies=True), gate, out := new_map(x))
    return out


class _GatedDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.kernels = kernels
        return _product(kernels, *tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, gate), kernels, grad = ctx.saved_tensors, ctx.kernels, channels_last(grad)
        of_x, of_weight, of_bias, of_gate = ctx.needs_input_grad[1:]
        grad_z = torch.mul(grad, gate, out=new_map(x))
        grads = (
            None,
            kernels.input_gradient(grad_z, weight, 1, None, new_map(x)) if of_x else None,
            kernels.weight_gradient(grad_z, x, weight, 1) if of_weight else None,
            grad_z.sum((0, 2, 3), dtype=torch.float32) if of_bias else None,
            _product(kernels, x, weight, bias, grad) if of_gate else None,
        )
        return only_needed(ctx, grads)
