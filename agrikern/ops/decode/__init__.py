"""The detection head's last step: from conv outputs to boxes, in one read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from agrikern.ops.decode import reference
from agrikern.ops.dispatch import FLOATING, Op
from agrikern.ops.layout import as_read
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.backend import needs_graph
from agrikern.runtime.maps import check_map, check_tensor, with_huge_pages

OP = Op("decode")


def decode_boxes(
    maps: Sequence[Tensor], anchors: Tensor, strides: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Decodes one map of [B, A·F, H, W] per level. F is 5 plus the number of classes.

    `anchors` is [levels, A, 2] in pixels, and `strides` is [levels]. Returns the rows
    [B, Σ A·H·W, F] of (x, y, w, h, objectness, classes), and the logits [B, A, H, W, F] of each
    level. The kernels serve inference: where a gradient is wanted, PyTorch decodes.
    """
    if not isinstance(maps, list | tuple) or not maps:
        raise TypeError(f"maps must be a list of tensors, one per level, got {type(maps).__name__}")
    rows, *logits = DecodeBoxes(maps, anchors, strides).run()
    return rows, logits


def anchor_major(x: Tensor, anchor_count: int) -> Tensor:
    """What the reference's gives, by a way whose gradient is channels-last after one copy."""
    pixels = x.permute(0, 2, 3, 1).unflatten(3, (anchor_count, -1))
    return pixels.permute(0, 3, 1, 2, 4).contiguous()


@dataclass
class DecodeBoxes(Operation):
    """Gives the rows, and then each level's logits."""

    name = OP.name

    maps: Sequence[Tensor]
    anchors: Tensor
    strides: Tensor

    def operands(self) -> tuple[Any, ...]:
        return self.anchors, self.strides, *self.maps

    def reference(self, anchors: Tensor, strides: Tensor, *maps: Tensor) -> Any:
        rows, logits = reference.decode_boxes(maps, anchors, strides)
        return rows, *logits

    def check(self) -> None:
        _check(self.maps, self.anchors, self.strides)

    def plan(self) -> Run | None:
        empty = [x for x in self.maps if not x.numel()]
        kernels = None if needs_graph(*self.operands()) else OP.kernels((empty or self.maps)[0])
        if kernels is None:
            return None
        batch, channels = self.maps[0].shape[:2]
        count = self.anchors.shape[1]
        fields = channels // count
        row_count = sum(count * x.shape[2] * x.shape[3] for x in self.maps)
        shapes = [(batch, count, *x.shape[2:], fields) for x in self.maps]
        specs, converters = zip(*(as_read(x, x.dtype) for x in self.maps), strict=True)
        decode = kernels.bind_forward(specs, count)

        def run(anchors: Tensor, strides: Tensor, *maps: Tensor) -> tuple[Tensor, ...]:
            rows = with_huge_pages(maps[0].new_empty((batch, row_count, fields)))
            logits = [with_huge_pages(rows.new_empty(shape)) for shape in shapes]
            decode(maps, anchors, strides, logits, rows)
            return rows, *logits

        return converting(run, [None, None, *converters])

    def keeps_channels_last(self) -> bool:
        return True


def _check(maps: Sequence[Tensor], anchors: Tensor, strides: Tensor) -> None:
    first = maps[0]
    for level, x in enumerate(maps):
        check_map(f"maps[{level}]", x)
        shape = (*first.shape[:2], *x.shape[2:])
        check_tensor(f"maps[{level}]", x, shape, first.device, (first.dtype,))
    count = anchors.shape[1] if isinstance(anchors, Tensor) and anchors.ndim == 3 else 3
    check_tensor("anchors", anchors, (len(maps), count, 2), first.device, FLOATING)
    check_tensor("strides", strides, (len(maps),), first.device, FLOATING)
    if not count or first.shape[1] % count or first.shape[1] < 5 * count:
        raise ValueError(
            f"maps must have at least 5 channels for each of the {count} anchors, and as many for "
            f"each, got {first.shape[1]}"
        )
