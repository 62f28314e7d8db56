"""SimAM: two reads of the input and one write. Backward keeps the input and two numbers a plane."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.autograd import first_order
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import as_read, channels_last, is_nchw_on_cpu, nchw_fallback_reason
from agrikern.ops.operation import Operation, Run, converting
from agrikern.ops.simam_gate import reference
from agrikern.runtime.backend import needs_graph
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import check_map, new_map

OP = Op("simam_gate")


def simam(x: Tensor, regularizer: float = 1e-4) -> Tensor:
    """x · σ(d² / 4v + ½): d is x less its plane's mean, and v the unbiased variance plus λ."""
    return SimAM(x, regularizer).run()


@dataclass
class SimAM(Operation):
    name = OP.name

    x: Tensor
    regularizer: float

    def reference(self, x: Tensor) -> Tensor:
        return reference.simam(x, self.regularizer)

    def check(self) -> None:
        check_map("x", self.x)

    def plan(self) -> Run | None:
        x = self.x
        trains = needs_graph(x)
        stays_nchw = not trains and is_nchw_on_cpu(x)
        kernels = OP.kernels(x, unless=None if trains or stays_nchw else nchw_fallback_reason(x))
        if kernels is None:
            return None
        if stays_nchw:
            return partial(kernels.forward_nchw, regularizer=float(self.regularizer))
        _, convert = as_read(x, x.dtype)
        return converting(
            partial(direct_apply(_SimAM), kernels, float(self.regularizer)), [convert]
        )


class _SimAM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, regularizer: float, x: Tensor) -> Tensor:
        out = new_map(x)
        statistics = x.new_empty((len(x), 2, x.shape[1]), dtype=torch.float32)
        kernels.forward(x, regularizer, statistics, out)
        ctx.save_for_backward(x, statistics)
        ctx.kernels = kernels
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        x, statistics = saved
        ctx.kernels.backward(channels_last(grad), x, statistics, grad_x := new_map(x))
        return None, None, grad_x
