from typing import Any

from torch import Tensor, nn
from torch.nn.utils import skip_init

from agrikern.ops import Atrous, Norm, Pointwise, switchable_atrous_conv
from agrikern.parity.case import PYRAMID, Call, Case, Shape


def case(
    name: str,
    shape: Shape,
    outputs: int,
    stride: int = 1,
    groups: int = 1,
    norm: bool = True,
    timed: bool = False,
) -> Case:
    inputs = shape[1]

    def call(self: Any, x: Tensor) -> Tensor:
        convs = (Pointwise(conv.weight, conv.bias) for conv in (self.pre, self.switch, self.post))
        finish = (Norm.of(self.bn), "silu") if norm else (None, None)
        return switchable_atrous_conv(
            x, Atrous(self.near, self.far, *convs), *finish, stride=stride, groups=groups
        )

    def module() -> nn.Module:
        weight = (outputs, inputs // groups, 3, 3)
        pre, switch, post = (
            skip_init(nn.Conv2d, inputs, inputs, 1),
            skip_init(nn.Conv2d, inputs, 1, 1),
            skip_init(nn.Conv2d, outputs, outputs, 1),
        )
        bn = nn.BatchNorm2d(outputs) if norm else None
        return Call(call, near=weight, far=weight, pre=pre, switch=switch, post=post, bn=bn)

    return Case(name, module, [shape], timed)


CASES = [
    case("stride-2", (2, 32, 9, 12), 48, stride=2),
    case("odd-without-norm", (2, 17, 7, 5), 15, norm=False),
    case("smallest-map-groups-2", (3, 14, 3, 3), 70, groups=2),
    *(case(level, (4, c, side, side), c, timed=True) for level, (c, side) in PYRAMID.items()),
]
