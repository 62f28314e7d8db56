"""A frozen detector that takes photos and gives boxes."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from agrikern.detect.photos import as_input
from agrikern.models import Detector, non_max_suppression
from agrikern.models.letterboxing import GREY
from agrikern.models.nms import MAX_CANDIDATES
from agrikern.swap import freeze


@dataclass(frozen=True)
class Thresholds:
    confidence: float = 0.25
    iou: float = 0.45
    multi_label: bool = False
    max_detections: int | None = None  # per image


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    cards = [str(i) for i in range(torch.cuda.device_count())]
    if name != "cpu" and not (kind == "cuda" and (index or "0") in cards):
        choices = ", ".join(["auto", "cpu", *(f"cuda:{i}" for i in cards)])
        raise ValueError(f"device must be one of {choices} here, got {name!r}")
    return torch.device(name)


class Finder:
    def __init__(self, model: Detector, thresholds: Thresholds, half: bool = False) -> None:
        if model.in_channels != 3:
            raise ValueError(f"photos have 3 channels, but the model takes {model.in_channels}")
        self.device, self.stride = model.stride.device, int(model.stride.max())
        self.dtype = torch.get_autocast_dtype(self.device.type) if half else torch.float32
        self.network, self.thresholds = freeze(model, self.dtype), thresholds
        self.seconds = 0.0  # in the network and in NMS
        self.truncated = 0  # images that lost boxes to a limit

    def warm_up(self, size: int) -> None:
        """Keeps a GPU's compiling and first-use checks out of `seconds`."""
        self([torch.full((3, size, size), GREY, dtype=torch.uint8)])
        self.seconds = 0.0

    def _suppress(
        self, prediction: tuple[Tensor, list[Tensor]], max_detections: int | None
    ) -> list[Tensor]:
        limit = max_detections or MAX_CANDIDATES
        found = non_max_suppression(
            prediction,
            confidence=self.thresholds.confidence,
            iou=self.thresholds.iou,
            multi_label=self.thresholds.multi_label,
            max_detections=limit + 1,  # one more shows that the limit cut some
        )
        for rows, boxes in zip(prediction[0], found, strict=True):
            self.truncated += len(boxes) > limit or self._has_too_many_candidates(rows)
        return [boxes[:limit].cpu() for boxes in found]

    def _has_too_many_candidates(self, rows: Tensor) -> bool:
        if len(rows) <= MAX_CANDIDATES:
            return False
        scores = rows[:, 4].float() * rows[:, 5:].amax(1).float()
        return int((scores > self.thresholds.confidence).sum()) > MAX_CANDIDATES

    def __call__(
        self, photos: Sequence[Tensor], margin: float = 0.0, default_limit: int | None = None
    ) -> list[Tensor]:
        """Rows of (x1, y1, x2, y2, score, class) in each photo's pixels, on the CPU.

        The photos are centred on one grey size, with at least `margin` strides to spare.
        `default_limit` stands in for a `max_detections` that the thresholds leave open.
        """
        height, width = (
            math.ceil(max(photo.shape[axis] for photo in photos) / self.stride + margin)
            * self.stride
            for axis in (1, 2)
        )
        batch, corners = torch.full((len(photos), height, width, 3), GREY, dtype=torch.uint8), []
        for slot, photo in zip(batch, photos, strict=True):
            top, left = (height - photo.shape[1]) // 2, (width - photo.shape[2]) // 2
            slot[top : top + photo.shape[1], left : left + photo.shape[2]] = photo.permute(1, 2, 0)
            corners.append((left, top))
        start = time.perf_counter()
        prediction = self.network(as_input(batch, self.device, self.dtype))
        found = self._suppress(prediction, self.thresholds.max_detections or default_limit)
        self.seconds += time.perf_counter() - start
        for boxes, corner, photo in zip(found, corners, photos, strict=True):
            limit = torch.tensor((photo.shape[2], photo.shape[1]) * 2)
            boxes[:, :4] = torch.minimum(
                (boxes[:, :4] - torch.tensor(corner * 2)).clamp(min=0), limit
            )
        return found


def rescaled(boxes: Tensor, photo: Tensor, size: tuple[int, int]) -> Tensor:
    """From the pixels of `photo` to those of its original, of this width and height."""
    return boxes * torch.tensor((size[0] / photo.shape[2], size[1] / photo.shape[1]) * 2 + (1, 1))
