from collections.abc import Callable, Sequence

from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.maps import MapSpec
from agrikern.runtime.native import dense, view


def _decode_level(x: Tensor, anchors: Tensor, stride: Tensor, logits: Tensor, rows: Tensor) -> None:
    """`rows` is this level's part of the [B, rows, F] result."""
    anchors = native.floats(anchors)
    stride = native.floats(stride)
    native.call(
        "decode_level",
        view(x, x.dtype),
        dense(anchors, 2 * len(anchors)),
        len(anchors),
        dense(stride, 1),
        dense(logits, x.numel(), x.dtype),
        native.address(rows, x.dtype),
        rows.stride(0) // rows.stride(1),
    )


def bind_forward(maps: Sequence[MapSpec], anchor_count: int) -> Callable[..., None]:
    sizes = [anchor_count * x.shape[2] * x.shape[3] for x in maps]

    def forward(
        maps: Sequence[Tensor],
        anchors: Tensor,
        strides: Tensor,
        logits: Sequence[Tensor],
        rows: Tensor,
    ) -> None:
        parts = rows.split_with_sizes(sizes, 1)
        for level in zip(maps, anchors.contiguous(), strides, logits, parts, strict=True):
            _decode_level(*level)

    return forward
