"""Takes a frame as cameras and libraries give it, without copying its pixels where it can."""

import sys
import warnings
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agrikern.detect.extras import need_extra
from agrikern.models.letterboxing import resized

CHANNEL_COUNTS = (1, 3, 4)  # grey, colour, and colour with alpha


class Frame(NamedTuple):
    pixels: Tensor  # uint8 [C, H, W], on the CPU
    is_bgr: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.pixels.shape[2], self.pixels.shape[1]

    def crop(self, left: int, top: int, right: int, bottom: int) -> "Frame":
        return self._replace(pixels=self.pixels[:, top:bottom, left:right])

    def photo(self, size: tuple[int, int]) -> Tensor:
        """RGB at this width and height. The channels are ordered last, when the pixels are few."""
        small = resized(self.pixels, size[::-1])[:3].expand(3, -1, -1)
        return small.flip(0) if self.is_bgr else small


def is_batch(source: Any) -> bool:
    if isinstance(source, np.ndarray | Tensor):
        return source.ndim == 4
    return isinstance(source, list | tuple)


def as_frame(source: Any, is_bgr: bool) -> Frame:
    """`is_bgr` describes arrays and tensors. Files and PIL images know their own channels."""
    if isinstance(source, np.ndarray):
        return _of_array(source, is_bgr)
    if isinstance(source, Tensor):
        _check(source, channel_axis=0, wanted="a tensor must be uint8 [3, H, W]")
        return Frame(source.cpu().expand(1, -1, -1) if source.ndim == 2 else source.cpu(), is_bgr)
    if isinstance(source, str | PathLike):
        need_extra("detect", "PIL")
        from agrikern.detect.photos import read_photo

        return Frame(read_photo(Path(source)))
    pillow = sys.modules.get("PIL.Image")  # a program that has such an image has imported it
    if pillow and isinstance(source, pillow.Image):
        if source.mode.startswith(("I", "F")):
            raise ValueError(f"a PIL image must have 8 bits, got mode {source.mode}; pass its path")
        rgb = source if source.mode == "RGB" else source.convert("RGB")
        return _of_array(np.asarray(rgb), is_bgr=False)
    raise TypeError(
        "a frame must be a NumPy array, a tensor, a PIL image or a path, got "
        f"{type(source).__name__}"
    )


def _check(pixels: np.ndarray | Tensor, channel_axis: int, wanted: str) -> None:
    shape = tuple(pixels.shape)
    has_channels = len(shape) == 3 and shape[channel_axis] in CHANNEL_COUNTS
    is_uint8 = pixels.dtype == (torch.uint8 if isinstance(pixels, Tensor) else np.uint8)
    if not is_uint8 or not (has_channels or len(shape) == 2) or 0 in shape:
        raise ValueError(f"{wanted}, or grey, or with alpha, got {pixels.dtype} {shape}")


def _of_array(array: np.ndarray, is_bgr: bool) -> Frame:
    _check(array, channel_axis=2, wanted="an array must be uint8 [H, W, 3]")
    array = np.atleast_3d(array)
    if array.shape[2] == 3 and array.strides[2] < 0:  # frame[..., ::-1]
        array = array[..., ::-1]
        is_bgr = not is_bgr
    if min(array.strides) < 0:
        array = array.copy()
    with warnings.catch_warnings():  # a camera's buffer may be read-only, and is only read
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return Frame(torch.from_numpy(array).permute(2, 0, 1), is_bgr)
