"""Draws detections on a photo, and saves the picture."""

import colorsys
import io
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from agrikern.detect.photos import as_image
from agrikern.detect.predictor import Detections
from agrikern.models.storage import write_atomically

MAX_JPEG_SIDE = 65_500


def drawable(name: str, label: int) -> str:
    """The built-in fonts have Latin letters only."""
    return name if name.isascii() and name.isprintable() else f"class {label}"


def annotate(photo: Tensor, found: Detections) -> Image.Image:
    image = as_image(photo)
    line = max(round(max(photo.shape) / 1500), 1)
    pen = ImageDraw.Draw(image)
    font = ImageFont.load_default(8 + 3 * line)
    for *corners, confidence, label in reversed(found.rows.tolist()):
        hue = (0.55 + 0.618 * label) % 1  # by the golden ratio, so neighbouring classes differ
        colour = tuple(round(255 * x) for x in colorsys.hsv_to_rgb(hue, 0.7, 1))
        text = f"{drawable(found.names[int(label)], int(label))} {confidence:.2f}"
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
