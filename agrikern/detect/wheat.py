"""Reads the Global Wheat Head CSV, in the layout of 2020 or of 2021. Both are in pixels."""

import csv
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agrikern.detect.dataset import Sample, Split
from agrikern.detect.folders import list_folder
from agrikern.detect.labels import cleaned, read_lines
from agrikern.detect.photos import DataError, photo_size

NAMES = ["wheat head"]
BY_BOX = ("imageid", "bbox", "width", "height")
BY_IMAGE = ("imagename", "boxesstring")
MAX_FAULTS = 10  # more than this,
MAX_FAULT_SHARE = 0.05  # and more than this share, mean that the CSV does not fit the photos
Box = tuple[float, ...]


@dataclass(frozen=True)
class Annotation:
    """All the boxes of a photo: one row of 2021, or its rows of 2020."""

    split: str
    place: str  # the file and the first line
    size: tuple[int, int]
    boxes: list[Box]


class Wheat(NamedTuple):
    splits: dict[str, Split]
    dropped: list[str]  # a sentence for each loss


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
        expected = "a plain number" if count == 1 else f"{count} numbers"
        raise ValueError(f"{what} must be {expected}, got {' '.join(texts)[:60]!r}")
    return numbers


def _pixels(row: dict[str, str], column: str) -> int:
    text = row[column]
    (number,) = _numbers(column, [text], 1)
    is_grouped = re.fullmatch(r"\d{1,3}\.\d{3}", text)  # a spreadsheet may write 1.000 for 1000
    if number < 1 or not number.is_integer() or is_grouped:
        raise ValueError(f"{column} must be a whole number, such as 1024, got {text[:60]!r}")
    return int(number)


def _boxes(row: dict[str, str], size: tuple[int, int]) -> list[Box]:
    """Class 0, and corners as shares of the photo."""
    if "bbox" in row:
        width = _pixels(row, "width")
        height = _pixels(row, "height")
        x, y, across, down = _numbers("bbox", row["bbox"].strip("[]()").split(","), 4)
        corners = [[x, y, x + across, y + down]]
    else:
        width, height = size
        corners = [
            _numbers("a box", box.split(), 4)
            for box in row["boxesstring"].split(";")
            if box.strip() not in ("", "no_box")
        ]
    for x1, y1, x2, y2 in corners:
        if x2 < x1 or y2 < y1:
            raise ValueError(f"the box ({x1:g}, {y1:g}) to ({x2:g}, {y2:g}) is reversed")
    return [(0, x1 / width, y1 / height, x2 / width, y2 / height) for x1, y1, x2, y2 in corners]


def _annotations(
    split: str, file: Path, folder: Path, photos: Sequence[Path]
) -> dict[Path, list[Annotation]]:
    known = defaultdict(list)
    for path in photos:
        for key in {path.name, path.stem}:
            known[unicodedata.normalize("NFC", key)].append(path)
    found = defaultdict[Path, list[Annotation]](list)
    for number, row in _rows(file):
        place = f"{file}, line {number}"
        name = row["imageid" if "bbox" in row else "imagename"]
        try:
            if len(paths := known[unicodedata.normalize("NFC", name)]) != 1:
                raise ValueError(
                    f"{len(paths) or 'no'} images under {folder} are named {name!r}; set --images"
                )
            own = found[paths[0]]
            if not own or "bbox" not in row:
                own.append(Annotation(split, place, size=photo_size(paths[0]), boxes=[]))
            own[-1].boxes.extend(_boxes(row, own[-1].size))
        except ValueError as error:
            raise DataError(f"{place}: {error}") from None
    if not any(annotation.boxes for own in found.values() for annotation in own):
        raise DataError(f"{file}: has no boxes")
    return found


def _check_few(faults: int, total: int, file: Path, problem: str) -> None:
    if faults > max(MAX_FAULTS, MAX_FAULT_SHARE * total):
        raise DataError(f"{file}: {faults} of {total} {problem}")


def read_wheat(files: Mapping[str, Path], images: Path | None) -> Wheat:
    """`files` has each split's CSV. Photos are at any depth under `images`, or the CSV's folder.

    A photo that is annotated twice with different boxes is dropped, since only one can be right.
    """
    folders = {split: (images or file.parent).resolve() for split, file in files.items()}
    photos = {folder: list_folder(folder).photos for folder in set(folders.values())}
    annotations = defaultdict[Path, list[Annotation]](list)
    for split, file in files.items():
        folder = folders[split]
        for path, own in _annotations(split, file, folder, photos[folder]).items():
            annotations[path] += own

    splits = {split: Split(samples=[], notes=Counter()) for split in files}
    dropped = []
    disputed = Counter[str]()
    for path, own in sorted(annotations.items()):
        if len({frozenset(annotation.boxes) for annotation in own}) > 1:
            places = " and ".join(annotation.place for annotation in own)
            dropped.append(f"Dropped {path.name}: {places} give it different boxes.")
            disputed.update({annotation.split for annotation in own})
            continue
        labels = cleaned(own[0].boxes)
        if outside := labels.notes["outside the photo dropped"]:
            dropped.append(f"Dropped {outside} of the boxes of {path.name}: outside the photo.")
        for split, rows in Counter(annotation.split for annotation in own).items():
            splits[split].samples.append(Sample(path=path, size=own[0].size, boxes=labels.boxes))
            splits[split].notes.update({**labels.notes, "repeated row(s) dropped": rows - 1})
    for split, (samples, notes) in splits.items():
        named = len(samples) + disputed[split]
        _check_few(disputed[split], named, files[split], "photos have rows with different boxes")
        outside = notes["outside the photo dropped"]
        boxes = outside + sum(len(sample.boxes) for sample in samples)
        _check_few(outside, boxes, files[split], "boxes are outside their photo; was it resized?")
    if unnamed := sorted(set().union(*photos.values()) - annotations.keys()):
        dropped.append(f"Left out {len(unnamed)} photo(s) in no row, such as {unnamed[0]}.")
    return Wheat(splits=splits, dropped=dropped)
