"""The anchor-based detection heads of YOLOv5 and YOLOv7."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.ops.decode import reference
from agrikern.program.folding import fold_implicit


class Detect(Layer):
    """One 1×1 conv per level. `anchors` holds a flat (w, h, ...) list in pixels for each level.

    Training gives each level's logits, [B, anchors, H, W, 5 + classes]. Eval gives the decoded
    rows, [B, rows, 5 + classes], and those logits.
    """

    anchors: Tensor  # [levels, anchors, 2], in cells
    stride: Tensor

    def __init__(
        self,
        num_classes: int,
        anchors: Sequence[Sequence[float]],
        in_channels: Sequence[int],
        strides: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        lengths = {len(level) for level in anchors}
        if (
            len(anchors) != len(in_channels)
            or len(lengths) != 1
            or min(lengths) % 2
            or 0 in lengths
        ):
            raise ValueError(
                f"anchors must have one list for each of the {len(in_channels)} inputs, all of the "
                f"same even length, got {anchors}"
            )
        self.nc = num_classes
        self.no = num_classes + 5
        self.nl = len(anchors)
        self.na = min(lengths) // 2
        self.register_buffer(
            "anchors", torch.tensor(anchors, dtype=torch.float32).view(self.nl, -1, 2)
        )
        self.register_buffer("stride", torch.ones(self.nl), persistent=False)
        self.m: Any = nn.ModuleList(nn.Conv2d(width, self.na * self.no, 1) for width in in_channels)
        self._set_strides(strides or [8 * 2**level for level in range(self.nl)])

    @torch.no_grad()
    def _set_strides(self, strides: Sequence[float]) -> None:
        """Orders the anchors as the strides, turns them into cells, and adds the bias priors."""
        self.stride.copy_(torch.tensor(strides))
        areas = self.anchors.prod(-1).mean(-1)
        if (areas[-1] - areas[0]) * (strides[-1] - strides[0]) < 0:
            self.anchors.copy_(self.anchors.flip(0))
        self.anchors /= self.stride.view(-1, 1, 1)
        for conv, stride in zip(self.m, strides, strict=True):
            bias = conv.bias.view(self.na, self.no)
            bias[:, 4] += math.log(8 / (640 / stride) ** 2)  # about 8 objects in a 640² image
            bias[:, 5:] += math.log(0.6 / (self.nc - 0.99999))

    def _logit_map(self, level: int, x: Tensor) -> Tensor:
        return self.m[level](x)

    def _pixel_anchors(self) -> Tensor:
        if "anchor_grid" in self._buffers:
            return self.get_buffer("anchor_grid").view(self.anchors.shape)
        return self.anchors * self.stride.view(-1, 1, 1)

    def forward(self, maps: list[Tensor]) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        maps = [self._logit_map(level, x) for level, x in enumerate(maps)]
        if self.training:
            return [reference.anchor_major(z, self.na) for z in maps]
        return reference.decode_boxes(maps, self._pixel_anchors(), self.stride)

    def _save_anchor_grid(self) -> None:
        """YOLOv7's heads save their anchors in pixels as well, and decode with those."""
        self.register_buffer("anchor_grid", self._pixel_anchors().view(self.nl, 1, -1, 1, 1, 2))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if f"{prefix}anchor_grid" in state_dict and "anchor_grid" not in self._buffers:
            self._save_anchor_grid()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Implicit(nn.Module):
    """One learnt value per channel."""

    def __init__(self, channels: int, mean: float) -> None:
        super().__init__()
        self.implicit = nn.Parameter(torch.empty(1, channels, 1, 1).normal_(mean, 0.02))


class IDetect(Detect):
    """Detect with a learnt offset before each conv, and a learnt scale after it."""

    def __init__(
        self,
        num_classes: int,
        anchors: Sequence[Sequence[float]],
        in_channels: Sequence[int],
        strides: Sequence[float] | None = None,
    ) -> None:
        super().__init__(num_classes, anchors, in_channels, strides)
        self._save_anchor_grid()
        self.ia: Any = nn.ModuleList(Implicit(width, mean=0.0) for width in in_channels)
        self.im: Any = nn.ModuleList(Implicit(self.na * self.no, mean=1.0) for _ in in_channels)

    def _logit_map(self, level: int, x: Tensor) -> Tensor:
        if "ia" not in self._modules:
            return self.m[level](x)
        return self.im[level].implicit * self.m[level](x + self.ia[level].implicit)

    @torch.no_grad()
    def fuse(self) -> None:
        """Folds the offsets and scales into the convs, and removes them."""
        if "ia" not in self._modules:
            return
        for conv, add, scale in zip(self.m, self.ia, self.im, strict=True):
            weight, bias = fold_implicit(conv.weight, conv.bias, add.implicit, scale.implicit)
            conv.weight.copy_(weight)
            conv.bias.copy_(bias)
        del self.ia, self.im
