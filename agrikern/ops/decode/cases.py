from typing import Any

import torch
from torch import Tensor, nn

from agrikern.ops import decode_boxes
from agrikern.parity.case import Call, Case, Shape, timed_cases


def case(
    name: str,
    batch: int,
    count: int,
    classes: int,
    sizes: list[tuple[int, int]],
) -> Case:
    def call(self: Any, maps: list[Tensor]) -> Any:
        return decode_boxes(maps, self.anchors, self.strides)

    def module() -> nn.Module:
        head = Call(call)
        levels = len(sizes)
        head.register_buffer(
            "anchors", 10 + 7.0 * torch.arange(levels * count * 2).view(levels, count, 2)
        )
        head.register_buffer("strides", 8.0 * 2 ** torch.arange(levels))
        return head

    shapes: list[Shape] = [(batch, count * (5 + classes), *size) for size in sizes]
    return Case(name, module, [shapes], trainable=False)


def _three_levels(finest: Shape) -> Case:
    batch, channels, height, width = finest
    if channels % 3 or channels < 18:
        raise ValueError(f"it needs 3 × (5 + classes) channels, got {channels}")
    sizes = [(-(-height // step), -(-width // step)) for step in (1, 2, 4)]
    return case("coco", batch, 3, channels // 3 - 5, sizes)


CASES = [
    case("two-classes", 2, 3, 2, [(6, 10), (3, 5)]),
    case("coco", 1, 3, 80, [(4, 6), (2, 3), (1, 2)]),
    case("one-anchor", 3, 1, 11, [(5, 1)]),
    *timed_cases(_three_levels, {"640": (1, 255, 80, 80)}),
]
