"""YOLO label files: one line per box, of class, centre and size as shares of the image."""

import math
from pathlib import Path

import torch
from torch import Tensor

from agrikern.detect.photos import DataError

MAX_BYTES = 64 << 20
SLACK = 0.01  # labelling tools round a box at the edge slightly past it


def read_lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path}: a text file may have {MAX_BYTES >> 20} MiB at most")
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise DataError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def label_path(photo: Path) -> Path:
    """Under `labels` in place of the last folder named `images`, or else beside the photo."""
    parts, beside = list(photo.parts[:-1]), photo.with_suffix(".txt")
    if "images" not in parts:
        return beside
    parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    apart = Path(*parts, beside.name)
    return beside if beside.exists() and not apart.exists() else apart


def _parse(line: str, classes: int) -> tuple[float, ...]:
    """(class, x1, y1, x2, y2). A polygon gives the box around it."""
    try:
        label, *numbers = map(float, line.split())
    except ValueError:
        raise ValueError(
            f"expected numbers with decimal points, apart by spaces, got {line.strip()[:60]!r}"
        ) from None
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError(f"expected class, x, y, width and height, got {len(numbers) + 1} values")
    if not (label.is_integer() and 0 <= label < classes):
        raise ValueError(f"the class must be a whole number from 0 to {classes - 1}, got {label:g}")
    for number in numbers:
        if not -SLACK <= number <= 1 + SLACK:
            hint = ": these look like pixels" if 1 < number < math.inf else ""
            raise ValueError(
                f"coordinates must be shares of the image, from 0 to 1, got {number:g}{hint}"
            )
    if len(numbers) > 4:
        return label, min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])
    x, y, width, height = numbers
    return label, x - width / 2, y - height / 2, x + width / 2, y + height / 2


def cleaned(rows: list[tuple[float, ...]]) -> tuple[Tensor, int]:
    """[n, 5] of class and corners within the image, without repeats; and how many had no size."""
    boxes = torch.tensor(list(dict.fromkeys(rows)), dtype=torch.float32).view(-1, 5)
    boxes[:, 1:].clamp_(0, 1)
    has_size = (boxes[:, 3:] > boxes[:, 1:3]).all(1)
    return boxes[has_size], int((~has_size).sum())


def read_labels(path: Path, classes: int) -> tuple[Tensor, int]:
    """As `cleaned` gives them. An image without a file has no boxes."""
    rows = []
    for number, line in enumerate(read_lines(path) if path.exists() else (), 1):
        if line.strip():
            try:
                rows.append(_parse(line, classes))
            except ValueError as error:
                raise DataError(f"{path}, line {number}: {error}") from None
    return cleaned(rows)


def centered(corners: Tensor) -> Tensor:
    return torch.cat(((corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]), 1)


def write_labels(path: Path, boxes: Tensor) -> None:
    rows = zip(boxes[:, 0].int().tolist(), centered(boxes[:, 1:]).tolist(), strict=True)
    path.write_text(
        "".join(f"{label} {' '.join(f'{x:.7f}' for x in box)}\n" for label, box in rows)
    )
