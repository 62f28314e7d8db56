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


def fitted(size: tuple[int, int], longer_side: int) -> tuple[int, int]:
    first, second = (max(round(side * longer_side / max(size)), 1) for side in size)
    return first, second


def resized(photo: Tensor, size: tuple[int, ...], antialias: bool = True) -> Tensor:
    """A uint8 [C, H, W] photo at (height, width). Only the CPU has a kernel for uint8."""
    if photo.shape[1:] == size:
        return photo
    if not photo.is_cpu:
        wide = F.interpolate(photo[None].float(), size, mode="bilinear", antialias=antialias)
        return wide[0].round_().byte()
    # The kernel reads planes or interleaved pixels in place, and anything else slowly.
    layout = torch.contiguous_format if photo.is_contiguous() else torch.channels_last
    batch = photo[None].contiguous(memory_format=layout)
    return F.interpolate(batch, size, mode="bilinear", antialias=antialias)[0]


def as_input(photos: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """From uint8 [B, H, W, 3] to a channels-last [B, 3, H, W] in [0, 1]. It travels as uint8."""
    return photos.to(device, non_blocking=True).permute(0, 3, 1, 2).to(dtype).div_(255)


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
    scaled = fitted((height, width), size)
    image = resized(photo, scaled, antialias=False)
    pad_y, pad_x = (size - side if stride is None else -side % stride for side in scaled)
    left = pad_x // 2
    top = pad_y // 2
    image = F.pad(image, (left, pad_x - left, top, pad_y - top), value=GREY)
    return image.contiguous().float().div_(255), Placement(scale, left, top, width, height)
