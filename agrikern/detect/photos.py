"""Reads photos. A photo is a uint8 [3, H, W] tensor, as a viewer shows it."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from agrikern.detect.bit_depth import load_as_8_bit
from agrikern.models.letterboxing import fitted, resized

# Documents, icons, films and data arrays. Pillow hands some of them to outside programs.
NOT_PHOTOS = {"BUFR", "CUR", "EPS", "FITS", "GRIB", "HDF5", "ICNS", "ICO", "IPTC", "MPEG", "WMF"}
SUFFIXES = {".mpo"} | {
    suffix
    for suffix, name in Image.registered_extensions().items()
    if name in Image.OPEN and name not in NOT_PHOTOS
}
FORMATS = [name for name in Image.ID if name not in NOT_PHOTOS]
# Most raw files are TIFFs, of which Pillow would read the thumbnail.
RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".iiq", ".nef", ".orf", ".pef", ".raf", ".rw2"}
UNREADABLE_SUFFIXES = (RAW_SUFFIXES | {".heic", ".heif", ".hif", ".jxl"}) - SUFFIXES
MAX_PIXELS = 160_000_000
ORIENTATION = 0x0112  # EXIF's tag; values from 5 on swap the sides
# `ImageOps.exif_transpose` also rewrites the other tags, and fails on those that cameras mistype.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides


class DataError(ValueError):
    """A data file cannot be used. The message names the place."""


class Decoded(NamedTuple):
    photo: Tensor
    size: tuple[int, int]  # width and height, before any resizing


def _upright(path: Path, longer_side: int | None) -> tuple[Image.Image, tuple[int, int]]:
    """An RGB image, which may be reduced towards `longer_side`, and its full size."""
    # Given a path, Pillow maps the file into memory, which scrambles a rotated TIFF.
    with path.open("rb") as file:
        image = Image.open(file, formats=FORMATS)
        size = image.size
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # A JPEG can be decoded at a half, a quarter or an eighth of its size.
        reduced = longer_side and image.draft("RGB", fitted(size, longer_side))
        rgb = load_as_8_bit(image, file).convert("RGB")
        # Read after the pixels: Pillow turns a TIFF as it loads it, and then removes the tag.
        orientation = image.getexif().get(ORIENTATION)
    if orientation in UPRIGHT:
        rgb = rgb.transpose(UPRIGHT[orientation])
        size = size[::-1] if orientation >= 5 else size
    return rgb, size if reduced else rgb.size


def decode_photo(path: Path, longer_side: int | None = None) -> Decoded:
    """The one source of a photo's pixels and size. `longer_side` resizes the pixels."""
    if path.suffix.lower() in UNREADABLE_SUFFIXES:
        raise DataError(f"{path}: {path.suffix} photos cannot be read; export it as JPEG or TIFF")
    if path.is_symlink() and not path.exists():
        raise DataError(f"{path}: is a broken link to {path.readlink()}")
    try:
        image, size = _upright(path, longer_side)
    except Image.DecompressionBombError:
        raise DataError(f"{path}: an image may have {MAX_PIXELS:,} pixels at most") from None
    except UnidentifiedImageError:
        raise DataError(f"{path}: not a whole image, or of a kind Pillow does not read") from None
    except (NotImplementedError, PermissionError, IsADirectoryError) as error:
        raise DataError(f"{path}: cannot be read: {error}") from None
    except Exception as error:  # each of Pillow's decoders has its own errors for a damaged file
        raise DataError(f"{path}: not a whole image ({error})") from None
    photo = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    if longer_side:
        photo = resized(photo, fitted(size, longer_side)[::-1])
    return Decoded(photo=photo, size=size)


def read_photo(path: Path, longer_side: int | None = None) -> Tensor:
    return decode_photo(path, longer_side).photo


def photo_size(path: Path) -> tuple[int, int]:
    """(width, height). It decodes as little as the format allows."""
    return decode_photo(path, longer_side=1).size


def as_image(photo: Tensor) -> Image.Image:
    return Image.fromarray(photo.permute(1, 2, 0).contiguous().numpy())
