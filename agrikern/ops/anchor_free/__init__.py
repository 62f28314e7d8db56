"""An anchor-free head's last step: from conv outputs to boxes, in one read.

Each cell predicts its distances to the four sides of a box (FCOS, Tian et al. 2019), perhaps as the
mean of a distribution over bins (Generalized Focal Loss, Li et al. 2020).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from agrikern.ops.anchor_free import reference
from agrikern.ops.anchor_free.arguments import FORMS, NO_KEYPOINTS, Decoding, Keypoints, Level
from agrikern.ops.dispatch import FLOATING, Op
from agrikern.ops.layout import channels_last
from agrikern.ops.operation import Operation, Run
from agrikern.runtime.backend import needs_graph
from agrikern.runtime.maps import check_map, check_tensor, with_huge_pages

OP = Op("anchor_free")


def decode_anchor_free(
    boxes: Sequence[Tensor],
    classes: Sequence[Tensor],
    strides: Tensor,
    bins: Tensor | None = None,
    extras: Sequence[Tensor] = (),
    form: str = "centres",
    keypoints: Keypoints | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Decodes one map of [B, 4·R, H, W] and one of [B, classes, H, W] per level.

    A side's distance, in cells, is Σ softmax(its R logits) · `bins`. Without bins, R is 1 and the
    logit is the distance. `form` is "centres" for (x, y, w, h), "corners", or "rotated", where the
    extras are the angle. Other extras are copied, or decoded as `keypoints`.

    Returns [B, 4 + classes + extras, Σ H·W], and the logits of the boxes, the classes and any
    extras, each [B, channels, Σ H·W]. Where a gradient is wanted, PyTorch decodes.
    """
    for name, maps in (("boxes", boxes), ("classes", classes), ("extras", extras)):
        if not isinstance(maps, list | tuple) or (
            len(maps) != len(boxes) and (maps or name != "extras")
        ):
            raise TypeError(f"{name} must be a list of tensors, one per level")
    if not boxes:
        raise ValueError("boxes must have at least one level")
    if form not in FORMS:
        raise ValueError(f"form must be one of {', '.join(FORMS)}, got {form!r}")
    decoded, *logits = DecodeAnchorFree(
        boxes, classes, strides, bins, extras, form, keypoints
    ).run()
    return decoded, logits


@dataclass
class DecodeAnchorFree(Operation):
    """Gives the decoded planes, and then the logits of the boxes, the classes and any extras."""

    name = OP.name

    boxes: Sequence[Tensor]
    classes: Sequence[Tensor]
    strides: Tensor
    bins: Tensor | None = None
    extras: Sequence[Tensor] = ()
    form: str = "centres"
    keypoints: Keypoints | None = None

    def operands(self) -> tuple[Any, ...]:
        return self.strides, self.bins, *self.boxes, *self.classes, *self.extras

    def reference(self, strides: Tensor, bins: Tensor | None, *maps: Tensor) -> Any:
        count = len(self.boxes)
        groups = [maps[first : first + count] for first in range(0, len(maps), count)]
        return reference.decode_anchor_free(groups, strides, bins, self.form, self.keypoints)

    def check(self) -> None:
        first = self.boxes[0]
        for name in ("boxes", "classes", "extras"):
            maps = getattr(self, name)
            for level, x in enumerate(maps):
                check_map(f"{name}[{level}]", x)
                shape = (first.shape[0], maps[0].shape[1], *self.boxes[level].shape[2:])
                check_tensor(f"{name}[{level}]", x, shape, first.device, (first.dtype,))
        check_tensor("strides", self.strides, (len(self.boxes),), first.device, FLOATING)
        if self.bins is not None:
            check_tensor("bins", self.bins, (first.shape[1] // 4,), first.device, FLOATING)
        sides = 4 if self.bins is None else 4 * max(len(self.bins), 1)
        if first.shape[1] != sides:
            raise ValueError(f"boxes must have {sides} channels, got {first.shape[1]}")
        extras = self.extras[0].shape[1] if self.extras else 0
        if self.form == "rotated" and (extras != 1 or self.keypoints):
            raise ValueError(f"rotated boxes need the angle as their one extra, got {extras}")
        if self.keypoints and (
            self.keypoints.fields not in (2, 3) or not extras or extras % self.keypoints.fields
        ):
            raise ValueError(
                f"extras must hold keypoints of 2 or 3 fields, got {extras} channels for "
                f"keypoints of {self.keypoints.fields}"
            )

    def plan(self) -> Run | None:
        groups = [maps for maps in (self.boxes, self.classes, self.extras) if maps]
        smallest = min((x for maps in groups for x in maps), key=Tensor.numel)
        kernels = None if needs_graph(*self.operands()) else OP.kernels(smallest)
        if kernels is None:
            return None
        batch = len(smallest)
        areas = [x.shape[2] * x.shape[3] for x in self.boxes]
        widths = [maps[0].shape[1] for maps in groups]
        shapes = [(batch, width, sum(areas)) for width in (4 + sum(widths[1:]), *widths)]
        form = self.form
        keypoints = self.keypoints or NO_KEYPOINTS

        def run(strides: Tensor, bins: Tensor | None, *maps: Tensor) -> tuple[Tensor, ...]:
            results = tuple(with_huge_pages(maps[0].new_empty(shape)) for shape in shapes)
            parts = zip(*(y.split_with_sizes(areas, 2) for y in results), strict=True)
            bins = None if bins is None else bins.contiguous()
            for level, (decoded, *logits) in enumerate(parts):
                kernels.forward(
                    Level(*map(channels_last, maps[level :: len(areas)])),
                    Decoding(bins=bins, stride=strides[level], form=form, keypoints=keypoints),
                    Level(*logits),
                    decoded,
                )
            return results

        return run

    def keeps_channels_last(self) -> bool:
        return True
