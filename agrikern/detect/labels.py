"""YOLO label files: one line per box, of class, centre and size as shares of the image."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from agrikern.detect.photos import DataError

MAX_BYTES = 64 << 20
SLACK = 0.01  # labelling tools round a box at the edge slightly past it
MAX_OVERHANG = 0.1  # of the image; corners that are read as centre and size soon pass it


class Labels(NamedTuple):
    boxes: Tensor  # [n, 5]: class and corners, as shares of the image
    notes: Counter[str]  # boxes that were changed or dropped; each key follows its count
    polygons: int = 0
    like_poses: int = 0  # polygons that read better as a box and its keypoints


def read_lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path}: a text file may have {MAX_BYTES >> 20} MiB at most")
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise DataError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def _parse(line: str, classes: int, keypoint_values: int) -> tuple[float, list[float]]:
    """The class, and the numbers of a box or a polygon. Keypoints are left out."""
    try:
        label, *numbers = map(float, line.split())
    except ValueError:
        raise ValueError(
            f"expected numbers with decimal points, apart by spaces, got {line.strip()[:60]!r}"
        ) from None
    if keypoint_values:
        if len(numbers) not in (4, 4 + keypoint_values):
            raise ValueError(
                f"kpt_shape asks for {5 + keypoint_values} values, got {len(numbers) + 1}"
            )
        numbers = numbers[:4]
    pose_hint = "; keypoints need kpt_shape in the data.yaml" if len(numbers) > 5 else ""
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError(
            f"expected class, x, y, width and height, got {len(numbers) + 1} values{pose_hint}"
        )
    if not (label.is_integer() and 0 <= label < classes):
        raise ValueError(f"the class must be a whole number from 0 to {classes - 1}, got {label:g}")
    for number in numbers:
        if not -SLACK <= number <= 1 + SLACK:
            hint = ": these look like pixels" if 1 < number < math.inf else ""
            raise ValueError(
                f"coordinates must be shares of the image, from 0 to 1, got {number:g}"
                f"{pose_hint if number == 2 and pose_hint else hint}"  # 2 flags a visible keypoint
            )
    return label, numbers


def _corners(numbers: Sequence[float]) -> tuple[float, float, float, float]:
    """A polygon gives the box around it."""
    if len(numbers) > 4:
        return min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])
    x, y, width, height = numbers
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _overhang(corners: Sequence[float]) -> float:
    return max(-min(corners), max(corners) - 1)


def _is_like_pose(numbers: Sequence[float]) -> bool:
    """Whether the first four numbers are a box that holds the later points, but not the second.

    A polygon's second point lies among its others. In a pose, that pair is the box's size.
    """
    left, top, right, bottom = box = _corners(numbers[:4])

    def holds(x: float, y: float) -> bool:
        return left - SLACK <= x <= right + SLACK and top - SLACK <= y <= bottom + SLACK

    def holds_keypoints(step: int) -> bool:
        points = zip(numbers[4::step], numbers[5::step], strict=True)
        return all(holds(x, y) or x == y == 0 for x, y in points)  # (0, 0) is not labelled

    steps = [step for step in (2, 3) if (len(numbers) - 4) % step == 0]
    return _overhang(box) <= SLACK and not holds(*numbers[2:4]) and any(map(holds_keypoints, steps))


def cleaned(rows: Sequence[tuple[float, ...]]) -> Labels:
    """From (class, x1, y1, x2, y2) rows: without repeats, and within the image."""
    given = torch.tensor(list(dict.fromkeys(rows)), dtype=torch.float32).view(-1, 5)
    boxes = torch.cat((given[:, :1], given[:, 1:].clamp(0, 1)), 1)
    had_size = (given[:, 3:] > given[:, 1:3]).all(1)
    has_size = (boxes[:, 3:] > boxes[:, 1:3]).all(1)
    clipped = ((given - boxes).abs() > SLACK).any(1)
    notes = {
        "of no size dropped": ~had_size,
        "outside the photo dropped": had_size & ~has_size,
        "clipped at the edge": clipped & has_size,
    }
    counts = Counter({phrase: int(marked.sum()) for phrase, marked in notes.items()})
    return Labels(boxes=boxes[has_size], notes=+counts)


def read_labels(path: Path, classes: int, keypoint_values: int = 0) -> Labels:
    """`keypoint_values` is how many numbers follow each box in a pose dataset."""
    rows = []
    polygons = []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            label, numbers = _parse(line, classes, keypoint_values)
        except ValueError as error:
            raise DataError(f"{path}, line {number}: {error}") from None
        corners = _corners(numbers)
        if _overhang(corners) > MAX_OVERHANG + 1e-6:
            raise DataError(
                f"{path}, line {number}: the box passes the edge by {_overhang(corners):.0%} of "
                f"the image, and may by {MAX_OVERHANG:.0%}; x and y must be its centre, followed "
                "by its width and height"
            )
        rows.append((label, *corners))
        if len(numbers) > 4:
            polygons.append(numbers)
    like_poses = sum(map(_is_like_pose, polygons))
    return cleaned(rows)._replace(polygons=len(polygons), like_poses=like_poses)


def centered(corners: Tensor) -> Tensor:
    return torch.cat(((corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]), 1)


def write_labels(path: Path, boxes: Tensor) -> None:
    rows = zip(boxes[:, 0].int().tolist(), centered(boxes[:, 1:]).tolist(), strict=True)
    path.write_text(
        "".join(f"{label} {' '.join(f'{x:.7f}' for x in box)}\n" for label, box in rows)
    )
