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
from agrikern.ops.library import compilable
from agrikern.ops.norm import Epilogue
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import check_tensor, is_channels_last, matmul_dtypes, new_map


def gated_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor) -> Tensor:
    """gate ⊙ (depthwise conv of x), padded by half its size. `weight` is [C, 1, k, k]."""
    return GatedDepthwise(x, weight, bias, gate).run()


@compilable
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


class _GatedDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: ModuleType, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, gate)
        ctx.kernels = kernels
        out = new_map(x)
        kernels.forward(x, weight, 1, Epilogue(bias=bias, multiplies=True), gate, out)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.kernels.gated_gradients(channels_last(grad), *saved, ctx.needs_input_grad[1:])
        return only_needed(ctx, (None, *grads))
