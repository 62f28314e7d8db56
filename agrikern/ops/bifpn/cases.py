from typing import Any

from torch import Tensor

from agrikern.ops import Source, weighted_sum
from agrikern.parity.case import PYRAMID, Call, Case, Shape


def case(
    name: str, shapes: list[Shape], normalization: str, activation: str | None, timed: bool = False
) -> Case:
    """A map that is half as high as the highest is upsampled."""
    height = max(shape[2] for shape in shapes)

    def call(self: Any, maps: list[Tensor]) -> Tensor:
        sources = [Source(x, upsample=x.shape[2] < height) for x in maps]
        return weighted_sum(sources, self.w, normalization, 1e-4, activation)

    return Case(name, lambda: Call(call, w=(len(shapes),)), [shapes], timed)


CASES = [
    case("softmax-upsampled", [(2, 48, 3, 5), (2, 48, 6, 10), (2, 48, 6, 10)], "softmax", "silu"),
    case("linear", [(2, 17, 5, 7)] * 3, "linear", "silu"),
    case("relu", [(2, 7, 4, 6), (2, 7, 2, 3), (2, 7, 4, 6), (2, 7, 2, 3)], "relu", None),
    case("silu", [(3, 70, 3, 3)] * 3, "silu", "relu"),
    case("none", [(2, 15, 1, 9)] * 5, "none", None),
]
for level, (c, side) in PYRAMID.items():
    shapes: list[Shape] = [(4, c, side // 2, side // 2), *[(4, c, side, side)] * 2]
    CASES.append(case(level, shapes, "linear", "silu", timed=True))
