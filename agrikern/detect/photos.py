"""Finds, reads and resizes photos. A photo is a uint8 [3, H, W] tensor, as a viewer shows it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".mpo")
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")  # Pillow hands some others to outside programs
MAX_PIXELS = 160_000_000
ORIENTATION = 0x0112  # EXIF's tag; values from 5 on swap the sides

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides


class DataError(ValueError):
    """A data file cannot be used. The message names the place."""


def find_photos(folder: Path) -> list[Path]:
    """At any depth, without hidden files and folders, such as the `._` copies that macOS leaves."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise DataError(f"{path}: an image may have {MAX_PIXELS:,} pixels at most") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(f"{path}: not a whole image ({error})") from None


def _shown_size(image: Image.Image) -> tuple[int, int]:
    turned = image.getexif().get(ORIENTATION) in (5, 6, 7, 8)
    return (image.height, image.width) if turned else image.size


def photo_size(path: Path) -> tuple[int, int]:
    """(width, height), from the header."""
    with _opened(path) as image:
        return _shown_size(image)


def read_photo(path: Path, longer_side: int | None = None) -> Tensor:
    """At its own size, or resized to `longer_side`."""
    with _opened(path) as image:
        width, height = _shown_size(image)
        if longer_side:  # a JPEG can be decoded at a half, a quarter or an eighth of its size
            image.draft("RGB", fitted(image.size, longer_side))
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):  # Pillow would clip these at 255
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        elif upright.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
        photo = torch.from_numpy(np.array(upright.convert("RGB"))).permute(2, 0, 1)
    return (
        photo if longer_side is None else resized(photo, fitted((width, height), longer_side)[::-1])
    )


def fitted(size: tuple[int, int], longer_side: int) -> tuple[int, int]:
    first, second = (max(round(side * longer_side / max(size)), 1) for side in size)
    return first, second


def resized(photo: Tensor, size: tuple[int, ...], antialias: bool = True) -> Tensor:
    """To (height, width). PyTorch's fast uint8 kernel wants channels-last."""
    if photo.shape[1:] == size:
        return photo
    batch = photo[None].contiguous(memory_format=torch.channels_last)
    return F.interpolate(batch, size, mode="bilinear", antialias=antialias)[0]


def as_image(photo: Tensor) -> Image.Image:
    return Image.fromarray(photo.permute(1, 2, 0).contiguous().numpy())


def as_input(photos: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """From uint8 [B, H, W, 3] to a channels-last [B, 3, H, W] in [0, 1]."""
    return photos.to(device, non_blocking=True).permute(0, 3, 1, 2).to(dtype).div_(255)
