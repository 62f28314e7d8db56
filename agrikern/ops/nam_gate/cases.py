from typing import Any

from torch import Tensor, nn

from agrikern.ops import Norm, nam
from agrikern.parity.case import Call, Case, Shape


def case(name: str, shape: Shape, features: int) -> Case:
    def call(self: Any, x: Tensor) -> Tensor:
        return nam(x, Norm.of(self.bn))

    return Case(name, lambda: Call(call, bn=nn.BatchNorm2d(features)), [shape])


CASES = [
    case("48", (2, 48, 5, 7), 48),
    case("few-channels", (3, 3, 9, 11), 3),
    case("spatial", (2, 17, 6, 5), 1),
]
