"""Detect and IDetect: one 1×1 conv per level, then decoding."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from agrikern.ops.decode import DecodeBoxes
from agrikern.ops.decode.reference import anchor_major
from agrikern.program.folding import fold_implicit
from agrikern.program.ir import Refusal
from agrikern.program.nodes import Call
from agrikern.recognize.matchers.pieces import Projection
from agrikern.recognize.proposal import Proposal, Proven
from agrikern.recognize.scope import Scope

OPERATIONS = "add arange convolution mul pow sigmoid sub"


def in_pixels(anchors: Tensor, strides: Tensor) -> Tensor:
    return anchors * strides.view(-1, 1, 1)


class Variant(NamedTuple):
    has_implicit_layers: bool
    has_anchor_grid: bool  # it decodes with YOLOv7's buffer in pixels, not with `anchors`

    def emit(self, scope: Scope, maps: list[Any]) -> Any:
        anchors = scope.weight("anchors")
        training = scope.setting("training")
        if not training and scope.compilation.autocast:
            raise Refusal("under autocast, each host decodes in a dtype of its own")
        logits = [scope.add(self._conv(scope, level).applied_to(x)) for level, x in enumerate(maps)]
        if training:
            return [scope.torch(anchor_major, z, anchor_count=anchors.shape[1]) for z in logits]

        strides = scope.weight("stride")
        device = scope.tensor(anchors).device
        if (tensor := scope.tensor(strides)).device != device:  # `to()` leaves YOLOv7's behind
            guard = scope.compilation.guard
            guard.entry(vars(scope.module), "stride")
            guard.content(tensor.tolist)
            strides = tensor.to(device)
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

    def shapes(batch: int, height: int, width: int) -> list[tuple[Any, ...]]:
        return [(batch, conv.in_channels, height + i, width + i) for i, conv in enumerate(convs)]

    # YOLOv7 leaves the implicit layers in place after it has folded them.
    implicit = (True, False) if {"ia", "im"} <= block._modules.keys() else (False,)
    saved = (True, False) if "anchor_grid" in block._buffers else (False,)
    variants = [Proven("head", Variant(i, s).emit) for i in implicit for s in saved]
    yield Proposal(OPERATIONS, shapes, lambda _: variants, caches_grids=True)
