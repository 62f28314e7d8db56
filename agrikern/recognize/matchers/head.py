"""Detect and IDetect: one 1×1 conv per level, then decoding."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from agrikern.ops.decode import DecodeBoxes, anchor_major
from agrikern.program.folding import fold_implicit
from agrikern.program.ir import Refusal
from agrikern.program.nodes import Call
from agrikern.recognize.matchers.pieces import Projection
from agrikern.recognize.proposal import Proposal, Proven, Seen
from agrikern.recognize.scope import Scope

OPERATIONS = "add arange convolution mul pow sigmoid sub"


def in_pixels(anchors: Tensor, strides: Tensor) -> Tensor:
    return anchors * strides.view(-1, 1, 1)


def refuse_autocast(scope: Scope) -> None:
    if scope.compilation.autocast:
        raise Refusal("under autocast, each host decodes in a dtype of its own")


def strides_on(scope: Scope, device: torch.device) -> Any:
    """A head's `stride` is no buffer, so `to()` may leave it behind."""
    strides = scope.weight("stride")
    if (tensor := scope.tensor(strides)).device == device:
        return strides
    guard = scope.compilation.guard
    guard.entry(vars(scope.module), "stride")
    guard.content(tensor.tolist)
    return tensor.to(device)


def growing_maps(widths: list[int]) -> Callable[[int, int, int], list[tuple[int, ...]]]:
    """One map for each level, and no two of one size."""
    return lambda batch, height, width: [
        (batch, channels, height + level, width + level) for level, channels in enumerate(widths)
    ]


class Variant(NamedTuple):
    has_implicit_layers: bool
    has_anchor_grid: bool  # it decodes with YOLOv7's buffer in pixels, not with `anchors`
    casts_to_float32: bool  # its grids, as YOLOv5 6.0 and 6.1 do

    def emit(self, scope: Scope, maps: list[Any]) -> Any:
        anchors = scope.weight("anchors")
        training = scope.setting("training")
        if not training:
            refuse_autocast(scope)
            if self.casts_to_float32 and scope.tensor(anchors).dtype.itemsize < 4:
                raise Refusal("it decodes partly in float32, which may widen its result")
        logits = [scope.add(self._conv(scope, level).applied_to(x)) for level, x in enumerate(maps)]
        if training:
            return [scope.torch(anchor_major, z, anchor_count=anchors.shape[1]) for z in logits]

        strides = strides_on(scope, scope.tensor(anchors).device)
        if self.has_anchor_grid:
            pixels = scope.torch(Tensor.reshape, scope.weight("anchor_grid"), tuple(anchors.shape))
        else:
            pixels = scope.torch(in_pixels, anchors, strides)
        rows, *levels = scope.add_several(DecodeBoxes(logits, pixels, strides), 1 + len(maps))
        return rows, levels

    def _conv(self, scope: Scope, level: int) -> Projection:
        conv = Projection.of(scope, f"m.{level}")
        if not self.has_implicit_layers:
            return conv
        implicit = [scope.weight(f"{name}.{level}.implicit") for name in ("ia", "im")]
        weight, bias = scope.add_several(Call(fold_implicit, (*conv, *implicit)), count=2)
        weight.shape = conv.weight.shape
        return Projection(weight, bias)


def match(block: Any, arity: int | None) -> Iterator[Proposal]:
    convs = block._modules.get("m")
    anchors = block._buffers.get("anchors")
    if not isinstance(convs, nn.ModuleList) or anchors is None or anchors.ndim != 3:
        return
    if arity != len(convs) or not all(isinstance(conv, nn.Conv2d) for conv in convs):
        return

    # YOLOv7 leaves the implicit layers in place after it has folded them.
    implicit = (True, False) if {"ia", "im"} <= block._modules.keys() else (False,)
    saved = (True, False) if "anchor_grid" in block._buffers else (False,)

    def variants(seen: Seen) -> Iterator[Proven]:
        for options in product(implicit, saved):
            yield Proven("head", Variant(*options, seen.casts_to_float32).emit)

    shapes = growing_maps([cast(nn.Conv2d, conv).in_channels for conv in convs])
    yield Proposal(OPERATIONS, shapes, variants, caches_grids=True)
