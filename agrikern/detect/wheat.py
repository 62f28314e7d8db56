"""Reads the Global Wheat Head CSV, in the layout of 2020 or of 2021. Both are in pixels."""

import csv
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from agrikern.detect.dataset import Sample, Split
from agrikern.detect.labels import cleaned, read_lines
from agrikern.detect.photos import DataError, find_photos, photo_size

NAMES = ["wheat head"]
BY_BOX, BY_IMAGE = ("imageid", "bbox", "width", "height"), ("imagename", "boxesstring")
Box = tuple[float, ...]


def _rows(file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and cells. A spreadsheet may have changed the commas."""
    lines = read_lines(file)
    for start, line in enumerate(lines[:20]):
        for delimiter in ",;\t":
            header = [
                cell.strip(' "').lower().replace(" ", "").replace("_", "")
                for cell in line.split(delimiter)
            ]
            if set(BY_BOX) <= set(header) or set(BY_IMAGE) <= set(header):
                reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
                try:
                    for cells in reader:
                        if any(cell.strip() for cell in cells):
                            if len(cells) < len(header) or any(cells[len(header) :]):
                                raise csv.Error(
                                    f"has {len(cells)} cells, but the header has {len(header)}"
                                )
                            yield (
                                start + 1 + reader.line_num,
                                dict(zip(header, map(str.strip, cells), strict=False)),
                            )
                except csv.Error as error:
                    raise DataError(
                        f"{file}, line {start + 1 + reader.line_num}: {error}"
                    ) from None
                return
    raise DataError(
        f"{file}: the header must have image_id, width, height and bbox, or image_name and "
        "BoxesString"
    )


def _numbers(what: str, texts: Sequence[str], count: int) -> list[float]:
    try:
        numbers = list(map(float, texts))
    except ValueError:
        numbers = []
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{what} must be {count} numbers, got {' '.join(texts)[:60]!r}")
    return numbers


def _boxes(row: dict[str, str], size: tuple[int, int]) -> list[Box]:
    """Class 0, and corners as shares of the photo."""
    if "bbox" in row:
        width, height = _numbers("width and height", [row["width"], row["height"]], 2)
        x, y, across, down = _numbers("bbox", row["bbox"].strip("[]()").split(","), 4)
        corners = [[x, y, x + across, y + down]]
    else:
        (width, height), text = size, row["boxesstring"]
        corners = [
            _numbers("a box", box.split(), 4)
            for box in text.split(";")
            if box.strip() not in ("", "no_box")
        ]
    for x1, y1, x2, y2 in corners:
        if (
            min(width, height) <= 0
            or x2 < x1
            or y2 < y1
            or x1 > width
            or y1 > height
            or min(x2, y2) < 0
        ):
            raise ValueError(
                f"the box ({x1:g}, {y1:g}) to ({x2:g}, {y2:g}) is reversed, or outside "
                f"{width:g}×{height:g}"
            )
    return [(0, x1 / width, y1 / height, x2 / width, y2 / height) for x1, y1, x2, y2 in corners]


def read_wheat(file: Path, images: Path) -> Split:
    """Photos are looked up at any depth under `images`, by their names with or without a suffix."""
    known: dict[str, list[Path]] = {}
    for path in find_photos(images):
        for key in (path.name, path.stem):
            known.setdefault(key, []).append(path)
    sizes, boxes = dict[Path, tuple[int, int]](), dict[Path, list[Box]]()
    for number, row in _rows(file):
        name = row["imageid" if "bbox" in row else "imagename"]
        try:
            if len(paths := known.get(name, [])) != 1:
                raise ValueError(
                    f"{len(paths) or 'no'} images under {images} are named {name!r}; set --images"
                )
            if paths[0] not in sizes:
                sizes[paths[0]] = photo_size(paths[0])
            boxes.setdefault(paths[0], []).extend(_boxes(row, sizes[paths[0]]))
        except ValueError as error:
            raise DataError(f"{file}, line {number}: {error}") from None
    if not boxes:
        raise DataError(f"{file}: has no rows")
    labels = {path: cleaned(rows) for path, rows in sorted(boxes.items())}
    samples = [Sample(path, sizes[path], kept) for path, (kept, _) in labels.items()]
    return Split(samples, sum(dropped for _, dropped in labels.values()))
