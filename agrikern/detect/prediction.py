"""Finds the objects in one photo, whole or in tiles, and draws them."""

import colorsys
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from agrikern.detect.inference import Finder, rescaled
from agrikern.detect.photos import as_image, fitted, resized
from agrikern.detect.tiles import merge, tile_grid
from agrikern.models.storage import write_atomically

MAX_JPEG_SIDE = 65_500


def find_whole(finder: Finder, photo: Tensor, size: int) -> Tensor:
    shape = photo.shape[2], photo.shape[1]
    small = resized(photo, fitted(shape, size)[::-1])
    return rescaled(finder([small])[0], small, shape)


def find_in_tiles(
    finder: Finder, photo: Tensor, side: int, overlap: float, size: int, batch_size: int
) -> Tensor:
    """A tile of `side` pixels goes to the network at `size`."""
    tiles, found = tile_grid((photo.shape[2], photo.shape[1]), side, overlap), []
    shape = tiles[0][2], tiles[0][3]
    scaled = tuple(max(round(length * size / side), 1) for length in shape[::-1])
    for first in range(0, len(tiles), batch_size):
        batch = tiles[first : first + batch_size]
        crops = [
            resized(photo[:, top:bottom, left:right], scaled) for left, top, right, bottom in batch
        ]
        for tile, crop, boxes in zip(batch, crops, finder(crops), strict=True):
            found.append(rescaled(boxes, crop, shape) + torch.tensor((*tile[:2] * 2, 0, 0)))
    return merge(tiles, found)


def describe(boxes: Tensor, names: Mapping[int, str]) -> dict[str, Any]:
    counts, rows = dict.fromkeys(names.values(), 0), []
    for *corners, confidence, label in boxes.tolist():
        counts[name := names[int(label)]] += 1
        box = [round(x, 2) for x in corners]
        rows.append(
            {"class": int(label), "name": name, "confidence": round(confidence, 4), "box": box}
        )
    return {
        "count": len(rows),
        "counts": {name: n for name, n in counts.items() if n},
        "boxes": rows,
    }


def drawable(name: str, label: int) -> str:
    """The built-in fonts have Latin letters only."""
    return name if name.isascii() and name.isprintable() else f"class {label}"


def annotate(photo: Tensor, boxes: Tensor, names: Mapping[int, str]) -> Image.Image:
    image, line = as_image(photo), max(round(max(photo.shape) / 1500), 1)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(8 + 3 * line)
    for *corners, confidence, label in reversed(boxes.tolist()):
        hue = (0.55 + 0.618 * label) % 1  # by the golden ratio, so neighbouring classes differ
        colour = tuple(round(255 * x) for x in colorsys.hsv_to_rgb(hue, 0.7, 1))
        text = f"{drawable(names[int(label)], int(label))} {confidence:.2f}"
        place = corners[0], max(corners[1] - 10 - 3 * line, 0)
        pen.rectangle(corners, outline=colour, width=line + 1)
        pen.rectangle(pen.textbbox(place, text, font), fill=colour)
        pen.text(place, text, "black", font)
    return image


def save_picture(image: Image.Image, folder: Path, stem: str) -> str:
    """Returns the file's name: a JPEG, or a PNG if it is too long for one."""
    suffix, format_name = ("jpg", "JPEG") if max(image.size) <= MAX_JPEG_SIDE else ("png", "PNG")
    content = io.BytesIO()
    image.save(content, format=format_name, quality=90)
    write_atomically(folder / f"{stem}.{suffix}", content.getvalue())
    return f"{stem}.{suffix}"
