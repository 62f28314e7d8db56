"""Brings 16-bit photos to 8 bits, also those that use a small part of their range."""

import re
import sys
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

WIDE_RANGE = 1 << 14  # values that span this much keep 64 levels or more in their high byte
OUTLIERS = 0.1  # percent at each end, such as dead and hot pixels
# Pillow's names for 16-bit colour. The last letter is the byte order: big, little or native.
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def to_8_bit(pixels: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """The high byte, or a linear stretch if the values span less than WIDE_RANGE.

    12-bit and thermal cameras give such values. All channels get the same stretch.
    """
    # 0 and 65535 mark saturation, and the border without data around an orthomosaic.
    measured = pixels[(pixels > 0) & (pixels < 65535)]
    if not measured.size:
        return (pixels >> 8).astype(np.uint8)
    low, high = np.percentile(measured, (OUTLIERS, 100 - OUTLIERS))
    span = high - low
    if span >= WIDE_RANGE or pixels.min() == pixels.max():
        return (pixels >> 8).astype(np.uint8)
    # Outliers widen the range by its own span at most, so the rest keeps a third of the levels.
    reach = span or np.inf
    black = max(float(pixels.min()), low - reach)
    white = min(float(pixels.max()), high + reach)
    levels = np.interp(np.arange(65536), (black, white), (0, 255))
    return levels.round().astype(np.uint8)[pixels]


def _raw_mode(tile: Any) -> str:
    """The layout of a tile's bytes, which is its decoder's first argument."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _low_bytes(file: IO[bytes], format_name: str) -> NDArray[np.uint8]:
    """Pillow keeps the high byte of 16-bit colour. Given the other byte order, it keeps the low."""
    image = Image.open(file, formats=[format_name])
    for index, tile in enumerate(image.tile):
        mode = DEEP_COLOUR.sub(lambda match: match[1] + OTHER_ORDER[match[2]], _raw_mode(tile))
        arguments = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        image.tile[index] = tile._replace(args=arguments)
    return np.asarray(image)


def _has_deep_planes(image: Image.Image) -> bool:
    """Pillow misreads these, or drops their low bytes."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
        and image.tag_v2.get(ExifTags.Base.BitsPerSample, ())[:3] == (16, 16, 16)
    )


def load_as_8_bit(image: ImageFile.ImageFile, file: IO[bytes]) -> Image.Image:
    """Loads an image that was just opened from `file`."""
    if _has_deep_planes(image):
        raise NotImplementedError("its 16-bit colours are in separate planes; save it interleaved")
    if image.format == "PNG" and _raw_mode(image.tile[0]) == "LA;16B":
        # Pillow would drop the grey's low byte. Read as RGBA, it is the second channel.
        image.tile = [image.tile[0]._replace(args="RGBA")]
        grey = np.asarray(image).view(">u2")[..., 0]
        return Image.fromarray(to_8_bit(grey.astype(np.uint16)))
    deep_colour = any(DEEP_COLOUR.fullmatch(_raw_mode(tile)) for tile in image.tile)
    image.load()
    if deep_colour:
        pixels = np.array(image, dtype=np.uint16)
        pixels <<= 8
        pixels |= _low_bytes(file, str(image.format))
        return Image.fromarray(to_8_bit(pixels[..., :3]))
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        if image.mode == "F" or pixels.min() < 0 or pixels.max() > 65535:
            raise NotImplementedError("its pixels have no fixed range; save it with 8 or 16 bits")
        return Image.fromarray(to_8_bit(pixels.astype(np.uint16)))
    return image
