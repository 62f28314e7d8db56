"""The stride-1 max pools of SPP, SPPF and SPPCSPC in one pass. Backward stores no indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.autograd import first_order
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import as_read, channels_last
from agrikern.ops.operation import Operation, Run, converting
from agrikern.ops.pyramid import reference
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import check_map

OP = Op("pyramid")


def pyramid_pool(x: Tensor, sizes: Sequence[int] = (5, 9, 13), cascade: bool = False) -> Tensor:
    """Max pools of x with these odd window sizes, concatenated: [B, len(sizes)·C, H, W].

    With `cascade`, each pools the result of the one before, as in SPPF. (5, 5, 5) in cascade has
    the values of (5, 9, 13), but breaks ties differently, so their gradients differ.
    """
    valid = isinstance(sizes, tuple | list) and len(sizes) > 0
    if not valid or not all(isinstance(k, int) and 0 < k < 2**31 and k % 2 for k in sizes):
        raise ValueError(f"sizes must be a list of odd positive integers, got {sizes!r}")
    return PyramidPool(x, tuple(sizes), bool(cascade)).run()


@dataclass
class PyramidPool(Operation):
    name = OP.name
    saves_launches = False

    x: Tensor
    sizes: tuple[int, ...]
    cascade: bool = False

    def reference(self, x: Tensor) -> Tensor:
        return reference.pyramid_pool(x, self.sizes, self.cascade)

    def check(self) -> None:
        check_map("x", self.x)

    def plan(self) -> Run | None:
        radii = [size // 2 for size in self.sizes]
        kernels = OP.kernels(self.x, radii)
        if kernels is None:
            return None
        _, convert = as_read(self.x, self.x.dtype)
        return converting(
            partial(direct_apply(_PyramidPool), kernels, radii, self.cascade), [convert]
        )


class _PyramidPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: ModuleType, radii: list[int], cascade: bool, x: Tensor
    ) -> Tensor:
        out = kernels.forward(x, radii, cascade)
        ctx.save_for_backward(x, out if cascade else None)
        ctx.kernels = kernels
        ctx.options = (radii, cascade)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = ctx.kernels.backward(channels_last(grad), *saved, *ctx.options)
        return None, None, None, grad_x
