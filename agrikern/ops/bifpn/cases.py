from typing import Any

import torch
from torch import Tensor

from agrikern.ops import Source, weighted_sum
from agrikern.ops.bifpn.filters import ScaledFilter
from agrikern.parity.case import Call, Case, Shape, halved, pyramid, timed_cases
from agrikern.runtime.maps import widened


def case(name: str, shapes: list[Shape], normalization: str, activation: str | None) -> Case:
    """A map that is half as high as the highest is upsampled."""
    height = max(shape[2] for shape in shapes)

    def call(self: Any, maps: list[Tensor]) -> Tensor:
        sources = [Source(x, upsample=x.shape[2] < height) for x in maps]
        return weighted_sum(sources, self.w, normalization, 1e-4, activation)

    return Case(name, lambda: Call(call, w=(len(shapes),)), [shapes])


def plus_rows(y: Tensor, filter_: Tensor) -> Tensor:
    """Adds a row of a filter to each channel, so that every entry and its place count in y."""
    rows = widened(filter_.flatten(1).to(y.dtype))
    ramp = torch.linspace(1, 2, rows.shape[1], device=y.device, dtype=rows.dtype)
    return y + (rows * ramp).sum(1).to(y.dtype)[:, None, None]


def with_filter(plain: Case, normalization: str) -> Case:
    """Also the filter of a 1×1 conv that reads the same maps side by side, the first unscaled."""
    shapes: Any = plain.shapes[0]

    def call(self: Any, maps: list[Tensor]) -> Tensor:
        places = [None, *reversed(range(len(maps) - 1))]
        scaled = ScaledFilter(self.filter, self.w, maps, places, normalization, eps=1e-4).run()
        return plus_rows(self.plain(maps), scaled)

    def module() -> Call:
        columns = sum(shape[1] for shape in shapes)
        return Call(
            call, plain=plain.module(), filter=(shapes[0][1], columns, 1, 1), w=(len(shapes),)
        )

    return Case(plain.name, module, plain.shapes)


CASES = [
    with_filter(
        case("softmax-upsampled", [(2, 48, 3, 5), *[(2, 48, 6, 10)] * 2], "softmax", "silu"),
        normalization="softmax",
    ),
    with_filter(case("linear", [(2, 17, 5, 7)] * 3, "linear", "silu"), "linear"),
    case("relu", [(2, 7, 4, 6), (2, 7, 2, 3), (2, 7, 4, 6), (2, 7, 2, 3)], "relu", None),
    case("silu", [(3, 70, 3, 3)] * 3, "silu", "relu"),
    case("none", [(2, 15, 1, 9)] * 5, "none", None),
    *timed_cases(
        lambda shape: case("", [halved(shape), shape, shape], "linear", "silu"), pyramid()
    ),
]
