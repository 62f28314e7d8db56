"""Fits a photo to a detector's input, and maps boxes back."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GREY = 114


class Placement(NamedTuple):
    """Where the photo lies in the letterboxed image."""

    scale: float
    left: int
    top: int
    width: int  # of the photo
    height: int

    def to_photo(self, detections: Tensor) -> Tensor:
        """A copy whose first four columns are in the photo's pixels, clipped to it."""
        out = detections.clone()
        out[:, 0:4:2] = ((out[:, 0:4:2] - self.left) / self.scale).clamp(0, self.width)
        out[:, 1:4:2] = ((out[:, 1:4:2] - self.top) / self.scale).clamp(0, self.height)
        return out


def letterbox(photo: Tensor, size: int = 640, stride: int | None = 32) -> tuple[Tensor, Placement]:
    """Scales a uint8 [C, H, W] photo so that its longer side is `size`, and pads it with grey.

    The padding makes each side a multiple of `stride`, or with None makes a square. The result is
    fp32 in [0, 1].
    """
    if (
        not isinstance(photo, Tensor)
        or photo.dtype is not torch.uint8
        or photo.ndim != 3
        or not photo.numel()
    ):
        got = (
            f"{photo.dtype} {tuple(photo.shape)}"
            if isinstance(photo, Tensor)
            else type(photo).__name__
        )
        raise ValueError(f"photo must be a uint8 tensor of shape [C, H, W], got {got}")
    if photo.shape[0] > max(photo.shape[2], 4):  # more channels than RGBA has, and than columns
        raise ValueError(
            f"photo must have the shape [C, H, W], got {tuple(photo.shape)}. "
            "If that is [H, W, C], pass photo.permute(2, 0, 1)"
        )
    if size < 1 or (stride is not None and stride < 1):
        raise ValueError(f"size and stride must be positive, got {size} and {stride}")
    height, width = photo.shape[1:]
    scale = size / max(height, width)
    scaled = [max(round(side * scale), 1) for side in (height, width)]
    image = F.interpolate(photo[None].float(), scaled, mode="bilinear")[0].round_()
    pad_y, pad_x = (size - side if stride is None else -side % stride for side in scaled)
    left, top = pad_x // 2, pad_y // 2
    image = F.pad(image, (left, pad_x - left, top, pad_y - top), value=GREY)
    return image / 255, Placement(scale, left, top, width, height)
