"""The anchor-based detection head: one 1×1 conv per level, then decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from agrikern.layers.fusion.conv_step import ConvStep
from agrikern.layers.fusion.flow import Feature, Refusal, Step
from agrikern.ops import decode_boxes
from agrikern.ops.conv.arguments import Filter
from agrikern.ops.decode.reference import anchor_major
from agrikern.runtime.backend import autocast_dtype


def fold_implicit(
    weight: Tensor, bias: Tensor | None, add: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """scale ⊙ (W(x + add) + b) = (scale ⊙ W)x + scale ⊙ (b + W·add), for a 1×1 conv."""
    shift = (weight * add).sum((1, 2, 3))
    return weight * scale.view(-1, 1, 1, 1), scale.flatten() * (
        shift if bias is None else shift + bias
    )


@dataclass(slots=True)
class Head(Step):
    convs: Sequence[ConvStep]
    anchor_count: int
    anchors: Tensor | None  # in pixels; None in training, which gives the logits alone
    strides: Tensor | None
    kind = "head"

    @classmethod
    def of(cls, head: Any, implicit: bool, saved_anchor_grid: bool) -> "Head":
        """`saved_anchor_grid`: decode with YOLOv7's buffer in pixels, not with `anchors`."""
        convs = []
        for level, module in enumerate(head.m):
            conv = ConvStep.of(module)
            if conv is None or not conv.geometry.is_pointwise(conv.filter.weight):
                raise Refusal("a conv has hooks, or is no plain 1×1 Conv2d")
            if implicit:
                add, scale = head.ia[level], head.im[level]
                weight, bias = fold_implicit(
                    conv.filter.weight, conv.bias, add.implicit, scale.implicit
                )
                conv = ConvStep(Filter(weight), bias, conv.geometry)
            convs.append(conv)
        if head.training:
            return cls(convs, head.anchors.shape[1], None, None)
        strides = head.stride.to(head.anchors.device, non_blocking=True)
        anchors = head.anchor_grid if saved_anchor_grid else head.anchors * strides.view(-1, 1, 1)
        return cls(convs, head.anchors.shape[1], anchors.reshape(head.anchors.shape), strides)

    def accepts(self, x: Feature) -> bool:
        levels = x.items if x.is_list else []
        if len(levels) != len(self.convs) or not all(level.is_map for level in levels):
            return False
        # Under autocast each host decodes in a dtype of its own.
        return self.anchors is None or autocast_dtype(self.anchors) is None

    def __call__(self, x: Feature) -> Feature:
        maps = [conv(level).map for conv, level in zip(self.convs, x.items, strict=True)]
        if self.anchors is None or self.strides is None:
            return x.with_value([anchor_major(z, self.anchor_count) for z in maps])
        return x.with_value(decode_boxes(maps, self.anchors, self.strides))

    def frozen(self, dtype: torch.dtype) -> Step:
        return replace(self, convs=[conv.frozen(dtype) for conv in self.convs])
