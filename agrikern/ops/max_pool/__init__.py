"""YOLOv7's 2×2 max pool. Backward finds each winner again, so no indices are stored."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops import recompute
from agrikern.ops.autograd import first_order
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import as_read, channels_last
from agrikern.ops.max_pool import reference
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import check_map, new_map

OP = Op("max_pool")


def max_pool_2x2(x: Tensor) -> Tensor:
    """The maximum of each 2×2 square. An odd last row or column is dropped."""
    return MaxPool(x).run()


@dataclass
class MaxPool(Operation):
    name = OP.name
    saves_launches = False

    x: Tensor
    recipe: Any = None  # of x

    def operands(self) -> tuple[Any, ...]:
        return self.x, self.recipe

    def reference(self, x: Tensor, _: Any) -> Tensor:
        return reference.max_pool_2x2(x)

    def check(self) -> None:
        check_map("x", self.x)
        if min(self.x.shape[2:]) < 2:
            raise ValueError(f"x must be at least 2×2, got shape {tuple(self.x.shape)}")

    def plan(self) -> Run | None:
        kernels = OP.kernels(self.x)
        if kernels is None:
            return None
        _, convert = as_read(self.x, self.x.dtype)
        return converting(partial(direct_apply(_MaxPool), kernels), [convert])


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, x: Tensor, recipe: Any) -> Tensor:
        batch, channels, height, width = x.shape
        out = new_map(x, (batch, channels, height // 2, width // 2))
        kernels.forward(x, out)
        kept, ctx.packing = recompute.pack([x], [recipe])
        ctx.save_for_backward(*kept)
        ctx.kernels = kernels
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        x = channels_last(*recompute.unpack(saved, ctx.packing))
        grad_x = new_map(x)
        if x.shape[2] % 2 or x.shape[3] % 2:
            grad_x.zero_()
        ctx.kernels.backward(channels_last(grad), x, grad_x)
        return None, grad_x, None
