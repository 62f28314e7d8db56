"""gnconv's step: a depthwise conv times a gate. The conv's output is neither written nor kept."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.autograd import first_order, only_needed
from agrikern.ops.depthwise import OP, check_arguments, reference
from agrikern.ops.layout import as_read, channels_last
from agrikern.ops.norm import Epilogue
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import check_tensor, is_channels_last, matmul_dtypes, new_map


def gated_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor) -> Tensor:
    """gate ⊙ (depthwise conv of x), padded by half its size. `weight` is [C, 1, k, k]."""
    return GatedDepthwise(x, weight, bias, gate).run()


@dataclass
class GatedDepthwise(Operation):
    name = OP.name

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    gate: Tensor

    def operands(self) -> tuple[Any, ...]:
        return self.x, self.weight, self.bias, self.gate

    def reference(self, *operands: Any) -> Tensor:
        return reference.gated_depthwise(*operands)

    def check(self) -> None:
        check_arguments(self.x, self.weight, self.bias, None, None, stride=1, keep_input=False)
        check_tensor("gate", self.gate, self.x.shape, self.x.device, matmul_dtypes(self.x)[:1])

    def plan(self) -> Run | None:
        kernels = OP.kernels(self.gate)
        if kernels is None:
            return None
        _, convert_x = as_read(self.x, self.gate.dtype)
        _, convert_gate = as_read(self.gate, self.gate.dtype)
        run = partial(direct_apply(_GatedDepthwise), kernels)
        return converting(run, [convert_x, None, None, convert_gate])

    def keeps_channels_last(self) -> bool:
        return is_channels_last(self.gate)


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
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, gate = saved
        kernels = ctx.kernels
        grad = channels_last(grad)
        needs_grad_x, needs_grad_weight, needs_grad_bias, needs_grad_gate = ctx.needs_input_grad[1:]
        grad_z = torch.mul(grad, gate, out=new_map(x))
        grads = (
            None,
            kernels.input_gradient(grad_z, weight, 1, None, new_map(x)) if needs_grad_x else None,
            kernels.weight_gradient(grad_z, x, weight, 1) if needs_grad_weight else None,
            grad_z.sum((0, 2, 3), dtype=torch.float32) if needs_grad_bias else None,
            _product(kernels, x, weight, bias, grad) if needs_grad_gate else None,
        )
        return only_needed(ctx, grads)
