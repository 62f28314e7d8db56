"""From frames to boxes: fits them to a network, runs it, suppresses, and maps the boxes back."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from agrikern.detect.frames import Frame, as_frame, is_batch
from agrikern.detect.networks import Source, open_network
from agrikern.detect.tiles import merge, tile_grid
from agrikern.models import non_max_suppression
from agrikern.models.letterboxing import GREY, fitted
from agrikern.models.nms import MAX_CANDIDATES


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one frame, best first, on the CPU."""

    rows: Tensor  # [n, 6]: x1, y1, x2, y2 in the frame's pixels, score and class
    size: tuple[int, int]  # the frame's width and height
    names: Mapping[int, str] = field(repr=False)
    truncated: bool  # a limit has cut some

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def boxes(self) -> Tensor:
        return self.rows[:, :4]

    @property
    def scores(self) -> Tensor:
        return self.rows[:, 4]

    @property
    def classes(self) -> Tensor:
        return self.rows[:, 5].long()

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(self.names[label] for label in sorted(self.classes.tolist())))

    def as_dict(self) -> dict[str, Any]:
        """As `agrikern predict` writes it."""
        boxes = [
            {
                "class": int(label),
                "name": self.names[int(label)],
                "confidence": round(score, 4),
                "box": [round(x, 2) for x in corners],
            }
            for *corners, score, label in self.rows.tolist()
        ]
        return {
            "width": self.size[0],
            "height": self.size[1],
            "truncated": self.truncated,
            "count": len(self),
            "counts": self.counts,
            "boxes": boxes,
        }


class Batch(NamedTuple):
    """One call of the network."""

    detections: list[Detections]
    logits: list[Tensor]
    size: tuple[int, int]  # the width and height of the network's input
    corners: list[tuple[int, int]]  # the left and top of each photo in it


class Predictor:
    """Finds the objects in frames. `predictor(frame)` gives Detections, and a batch gives a list.

    `checkpoint` is ours, a host's, an exported .onnx, or a Detector. A frame is a uint8 array
    [H, W, 3], a uint8 tensor [3, H, W], a PIL image or a path. `channel_order` is that of arrays
    and tensors: OpenCV's are "bgr".

    A frame's longer side is scaled to `image_size`, by default as in training. With `tile`, it is
    cut into tiles of that many pixels instead, which are scaled only if `image_size` is given.
    """

    def __init__(
        self,
        checkpoint: Source,
        *,
        channel_order: Literal["rgb", "bgr"] = "rgb",
        image_size: int | None = None,
        confidence: float = 0.25,
        iou: float = 0.45,
        multi_label: bool = False,
        max_detections: int | None = None,
        tile: int | None = None,
        overlap: float = 0.2,
        batch_size: int = 8,
        device: str = "auto",
        half: bool = False,
    ) -> None:
        if channel_order not in ("rgb", "bgr"):
            raise ValueError(f"channel_order must be 'rgb' or 'bgr', got {channel_order!r}")
        for name, share in (("confidence", confidence), ("iou", iou)):
            if not 0 <= share <= 1:
                raise ValueError(f"{name} must be between 0 and 1, got {share}")
        counts = {
            "image_size": image_size,
            "max_detections": max_detections,
            "tile": tile,
            "batch_size": batch_size,
        }
        for name, count in counts.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ValueError(f"{name} must be a positive integer, got {count!r}")
        self.network = open_network(checkpoint, device=str(device), half=half)
        self.names = self.network.names
        self.channel_order = channel_order
        self.image_size = image_size or tile or self.network.image_size
        self.confidence = confidence
        self.iou = iou
        self.multi_label = multi_label
        self.max_detections = max_detections
        self.tile = tile
        self.overlap = overlap
        self.batch_size = batch_size

    def __call__(self, frames: Any) -> Any:
        if not is_batch(frames):
            return self([frames])[0]
        is_bgr = self.channel_order == "bgr"
        found = []
        for first in range(0, len(frames), self.batch_size):
            batch = [as_frame(frame, is_bgr) for frame in frames[first : first + self.batch_size]]
            if self.tile:
                found += [self._in_tiles(frame, self.tile) for frame in batch]
                continue
            # Padding to a neighbour's shape would change a frame's boxes.
            for shape, alike in groupby(batch, lambda frame: fitted(frame.size, self.image_size)):
                found += self._scaled_to(list(alike), shape)
        return found

    def _scaled_to(self, frames: Sequence[Frame], size: tuple[int, int]) -> list[Detections]:
        photos = [frame.photo(size) for frame in frames]
        return self.run_batch(photos, sizes=[frame.size for frame in frames]).detections

    def _in_tiles(self, frame: Frame, side: int) -> Detections:
        tiles = tile_grid(frame.size, side, self.overlap)
        width, height = (max(round(length * self.image_size / side), 1) for length in tiles[0][2:])
        parts = []
        for first in range(0, len(tiles), self.batch_size):
            crops = [frame.crop(*tile) for tile in tiles[first : first + self.batch_size]]
            parts += self._scaled_to(crops, (width, height))
        shifted = [
            part.rows + torch.tensor((left, top, left, top, 0, 0))
            for (left, top, _, _), part in zip(tiles, parts, strict=True)
        ]
        return Detections(
            rows=merge(tiles, shifted),
            size=frame.size,
            names=self.names,
            truncated=any(part.truncated for part in parts),
        )

    def padded(self, side: int, margin: float = 0.0) -> int:
        """The next multiple of the stride that leaves `margin` strides to spare."""
        return math.ceil(side / self.network.stride + margin) * self.network.stride

    def run_batch(
        self, photos: Sequence[Tensor], sizes: Sequence[tuple[int, int]], margin: float = 0.0
    ) -> Batch:
        """Centres RGB photos on one grey size. They are scaled from originals of these `sizes`."""
        height = self.padded(max(photo.shape[1] for photo in photos), margin)
        width = self.padded(max(photo.shape[2] for photo in photos), margin)
        images = torch.full((len(photos), height, width, 3), GREY, dtype=torch.uint8)
        corners = []
        for image, photo in zip(images, photos, strict=True):
            top = (height - photo.shape[1]) // 2
            left = (width - photo.shape[2]) // 2
            image[top : top + photo.shape[1], left : left + photo.shape[2]] = photo.permute(1, 2, 0)
            corners.append((left, top))
        outputs = self.network(images)
        limit = self.max_detections or MAX_CANDIDATES
        survivors = non_max_suppression(
            outputs.rows,
            confidence=self.confidence,
            iou=self.iou,
            multi_label=self.multi_label,
            max_detections=limit + 1,  # one more shows that the limit cut some
        )
        detections = [
            Detections(
                rows=_to_original(found[:limit], corner=corner, photo=photo, size=size),
                size=size,
                names=self.names,
                truncated=len(found) > limit or self._has_too_many_candidates(rows),
            )
            for found, rows, corner, photo, size in zip(
                survivors, outputs.rows, corners, photos, sizes, strict=True
            )
        ]
        return Batch(detections, logits=outputs.logits, size=(width, height), corners=corners)

    def _has_too_many_candidates(self, rows: Tensor) -> bool:
        if len(rows) <= MAX_CANDIDATES:
            return False
        scores = rows[:, 4].float() * rows[:, 5:].amax(1).float()
        return int((scores > self.confidence).sum()) > MAX_CANDIDATES


def _to_original(
    rows: Tensor, corner: tuple[int, int], photo: Tensor, size: tuple[int, int]
) -> Tensor:
    scale = torch.tensor((size[0] / photo.shape[2], size[1] / photo.shape[1]) * 2)
    boxes = (rows[:, :4] - torch.tensor(corner * 2)) * scale
    return torch.cat((boxes.clamp_(min=0).minimum(torch.tensor(size * 2)), rows[:, 4:]), 1)
