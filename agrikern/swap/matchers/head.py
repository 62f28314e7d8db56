"""Detect and IDetect."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from agrikern.layers.fusion import Binder, Refusal
from agrikern.layers.fusion.head import Head
from agrikern.swap.probe import Kind, prove

OPERATIONS = ("add", "arange", "convolution", "mul", "pow", "sigmoid", "sub")


def match(block: Any, method: Callable[..., Any]) -> Binder | None:
    convs, anchors = block._modules.get("m"), block._buffers.get("anchors")
    if not isinstance(convs, nn.ModuleList) or anchors is None or anchors.ndim != 3:
        return None
    if not all(isinstance(conv, nn.Conv2d) for conv in convs):
        return None
    if not isinstance(getattr(block, "stride", None), Tensor):
        raise Refusal("it has no strides yet")

    def shapes(batch: int, height: int, width: int) -> list[tuple[Any, ...]]:
        return [(batch, conv.in_channels, height + i, width + i) for i, conv in enumerate(convs)]

    # YOLOv7 leaves the implicit layers in place after it has folded them.
    implicit = (True, False) if {"ia", "im"} <= block._modules.keys() else (False,)
    saved = (True, False) if "anchor_grid" in block._buffers else (False,)
    binders = [partial(Head.of, implicit=i, saved_anchor_grid=s) for i in implicit for s in saved]
    return prove(block, method, Kind(OPERATIONS, shapes, compares_sizes=True), lambda _: binders)
