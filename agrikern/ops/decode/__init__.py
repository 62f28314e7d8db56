"""The detection head's last step: from conv outputs to boxes, in one read."""

from collections.abc import Sequence

from torch import Tensor

from agrikern.ops.decode import reference
from agrikern.ops.dispatch import FLOATING, Op
from agrikern.ops.layout import channels_last
from agrikern.runtime.backend import needs_graph, needs_reference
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
    if needs_reference(*maps, anchors, strides):
        return reference.decode_boxes(maps, anchors, strides)
    _check(maps, anchors, strides)
    empty = [x for x in maps if not x.numel()]
    kernels = None if needs_graph(*maps, anchors, strides) else OP.kernels((empty or maps)[0])
    if kernels is None:
        return reference.decode_boxes(maps, anchors, strides)

    batch, count = maps[0].shape[0], anchors.shape[1]
    fields = maps[0].shape[1] // count
    sizes = [count * x.shape[2] * x.shape[3] for x in maps]
    rows = with_huge_pages(maps[0].new_empty((batch, sum(sizes), fields)))
    logits = [with_huge_pages(x.new_empty((batch, count, *x.shape[2:], fields))) for x in maps]
    for level, part in enumerate(rows.split(sizes, 1)):
        x = channels_last(maps[level])
        kernels.forward(x, anchors[level].contiguous(), strides[level], logits[level], part)
    return rows, logits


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
