from typing import Any

from torch import Tensor

from agrikern.ops import Source, weighted_sum
from agrikern.ops.bifpn.filters import ScaledFilter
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


def with_filter(plain: Case, outputs: int, normalization: str) -> Case:
    """Also the filter of a 1×1 conv that reads the same maps side by side, the first unscaled."""
    shapes: Any = plain.shapes[0]

    def call(self: Any, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        places = [None, *reversed(range(len(maps) - 1))]
        scaled = ScaledFilter(self.filter, self.w, maps, places, normalization, eps=1e-4).run()
        return self.plain(maps), scaled.to(maps[0].dtype)

    def module() -> Call:
        columns = sum(shape[1] for shape in shapes)
        return Call(call, plain=plain.module(), filter=(outputs, columns, 1, 1), w=(len(shapes),))

    return Case(plain.name, module, plain.shapes)


CASES = [
    with_filter(
        case("softmax-upsampled", [(2, 48, 3, 5), *[(2, 48, 6, 10)] * 2], "softmax", "silu"),
        outputs=40,
        normalization="softmax",
    ),
    with_filter(case("linear", [(2, 17, 5, 7)] * 3, "linear", "silu"), 9, "linear"),
    case("relu", [(2, 7, 4, 6), (2, 7, 2, 3), (2, 7, 4, 6), (2, 7, 2, 3)], "relu", None),
    case("silu", [(3, 70, 3, 3)] * 3, "silu", "relu"),
    case("none", [(2, 15, 1, 9)] * 5, "none", None),
]
for level, (c, side) in PYRAMID.items():
    shapes: list[Shape] = [(4, c, side // 2, side // 2), *[(4, c, side, side)] * 2]
    CASES.append(case(level, shapes, "linear", "silu", timed=True))
