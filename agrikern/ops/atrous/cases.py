from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import skip_init

from agrikern.ops import Atrous, Norm, Pointwise, switchable_atrous_conv
from agrikern.ops.atrous.filters import StandardizedFilters
from agrikern.parity.case import Call, Case, Shape, pyramid, timed_cases


def case(
    name: str,
    shape: Shape,
    outputs: int,
    stride: int = 1,
    groups: int = 1,
    norm: bool = True,
    standardized: bool = False,
) -> Case:
    """`standardized` makes the two filters as the layer does, from a weight and a difference."""
    inputs = shape[1]

    def call(self: Any, x: Tensor) -> Tensor:
        convs = (Pointwise(conv.weight, conv.bias) for conv in (self.pre, self.switch, self.post))
        finish = (Norm.of(self.bn), "silu") if norm else (None, None)
        filters = self.weight, self.far
        if standardized:
            filters = StandardizedFilters(*filters, self.weight_gamma, self.weight_beta).run()
        return switchable_atrous_conv(
            x, Atrous(*filters, *convs), *finish, stride=stride, groups=groups
        )

    def module() -> nn.Module:
        weight = (outputs, inputs // groups, 3, 3)
        pre = skip_init(nn.Conv2d, inputs, inputs, 1)
        switch = skip_init(nn.Conv2d, inputs, 1, 1)
        post = skip_init(nn.Conv2d, outputs, outputs, 1)
        bn = nn.BatchNorm2d(outputs) if norm else None
        block = Call(call, weight=weight, far=weight, pre=pre, switch=switch, post=post, bn=bn)
        if standardized:
            shifts = torch.linspace(-0.01, 0.01, outputs).view(-1, 1, 1, 1)
            block.register_buffer("weight_gamma", torch.empty_like(shifts))
            block.register_buffer("weight_beta", shifts)
        return block

    return Case(name, module, [shape])


CASES = [
    case("stride-2", (2, 32, 9, 12), 48, stride=2, standardized=True),
    case("odd-without-norm", (2, 17, 7, 5), 15, norm=False),
    case("stride-3", (1, 8, 7, 8), 24, stride=3, norm=False, standardized=True),
    case("stride-4-groups-2", (2, 6, 14, 5), 10, stride=4, groups=2),
    case("smallest-map-groups-2", (3, 14, 3, 3), 70, groups=2),
    *timed_cases(lambda shape: case("", shape, shape[1]), pyramid()),
]
