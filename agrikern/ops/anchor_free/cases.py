from typing import Any

import torch
from torch import Tensor, nn

from agrikern.ops import Keypoints, decode_anchor_free
from agrikern.parity.case import Call, Case, Shape, timed_cases

# For each task, the channels of its extras and its options.
TASKS: dict[str, tuple[int, dict[str, Any]]] = {
    "centres": (0, {}),
    "corners": (0, {"form": "corners"}),
    "masks": (32, {}),
    "pose": (51, {"keypoints": Keypoints()}),
    "points": (4, {"form": "corners", "keypoints": Keypoints(fields=2, gain=1.0, offset=0.5)}),
    "rotated": (1, {"form": "rotated"}),
}


def case(
    name: str,
    batch: int,
    bins: int,
    classes: int,
    sizes: list[tuple[int, int]],
    task: str = "centres",
) -> Case:
    extra_channels, options = TASKS[task]

    def call(self: Any, boxes: list[Tensor], scores: list[Tensor], extras: Any = ()) -> Any:
        return decode_anchor_free(boxes, scores, self.strides, self.bins, extras, **options)

    def module() -> nn.Module:
        head = Call(call)
        head.register_buffer("bins", 1.0 * torch.arange(bins) if bins > 1 else None)
        head.register_buffer("strides", 8.0 * 2 ** torch.arange(len(sizes)))
        return head

    widths = [width for width in (4 * bins, classes, extra_channels) if width]
    shapes: list[list[Shape]] = [[(batch, width, *size) for size in sizes] for width in widths]
    return Case(name, module, shapes, trainable=False)


def _three_levels(finest_scores: Shape) -> Case:
    batch, classes, height, width = finest_scores
    sizes = [(-(-height // step), -(-width // step)) for step in (1, 2, 4)]
    return case("coco", batch, 16, classes, sizes)


CASES = [
    case("pose", 2, 16, 1, [(7, 10), (3, 5)], task="pose"),
    case("coco", 1, 16, 80, [(4, 6), (2, 3), (1, 2)]),
    case("end-to-end", 3, 1, 19, [(5, 7), (1, 1)], task="corners"),
    case("masks", 2, 5, 3, [(9, 8)], task="masks"),
    case("points", 2, 1, 2, [(6, 3), (3, 2)], task="points"),
    case("rotated", 2, 16, 15, [(5, 6), (3, 3)], task="rotated"),
    *timed_cases(_three_levels, {"640": (1, 80, 80, 80)}),
]
