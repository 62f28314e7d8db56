"""Pairs the photos of a folder with their label files, in any letter case, as Windows would."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from agrikern.detect.photos import SUFFIXES, DataError

CLASS_LISTS = ("classes.txt", "labels.txt")  # labelling tools leave these among the labels


class LabelFiles(NamedTuple):
    by_photo: dict[Path, Path]
    orphans: list[Path]  # in the `labels` folder, and of no photo


def _children(folder: Path) -> list[Path]:
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in children if not path.name.startswith(".")]


def _folded(name: str) -> str:
    """Without case, and with accents in one form: macOS stores them apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


def _subfolder(folder: Path, name: str) -> Path:
    if (folder / name).exists():
        return folder / name
    alike = (path for path in _children(folder) if _folded(path.name) == _folded(name))
    return next(alike, folder / name)


def label_folder(folder: Path) -> Path:
    """`labels` in place of the last folder named `images`, or else the photos' own folder."""
    named = [path for path in (folder, *folder.parents) if path.name.lower() == "images"]
    if not named:
        return folder
    images = next((path for path in named if path.name == "images"), named[0])
    place = images.parent
    for name in ("labels", *folder.relative_to(images).parts):
        place = _subfolder(place, name)
    return place


def _texts(folder: Path) -> list[Path]:
    return [path for path in _children(folder) if path.suffix.lower() == ".txt"]


def _pair(photos: Iterable[Path], labels: Iterable[Path]) -> dict[Path, Path]:
    """The labels of `a.jpg` are in `a.txt` or `a.jpg.txt`. The same spelling comes first."""
    exact = defaultdict(set)
    folded = defaultdict(set)
    for photo in photos:
        for name in (photo.stem, photo.name):
            exact[name].add(photo)
            folded[_folded(name)].add(photo)
    pairs: dict[Path, Path] = {}
    for label in labels:
        for photo in exact[label.stem] or folded[_folded(label.stem)]:
            first = pairs.setdefault(photo, label)
            if first != label and first.read_bytes().split() != label.read_bytes().split():
                raise DataError(f"{first} and {label} both label {photo.name}; remove one")
    return pairs


def find_label_files(folder: Path, wanted: Sequence[Path]) -> LabelFiles:
    """For the `wanted` photos and the folder's others. `labels` comes before beside the photo."""
    photos = {*wanted, *(path for path in _children(folder) if path.suffix.lower() in SUFFIXES)}
    beside = _pair(photos, _texts(folder))
    if (labels := label_folder(folder)) == folder:
        return LabelFiles(by_photo=beside, orphans=[])
    texts = _texts(labels)
    apart = _pair(photos, texts)
    unused = set(texts) - set(apart.values())
    orphans = [path for path in sorted(unused) if path.name.lower() not in CLASS_LISTS]
    return LabelFiles(by_photo=beside | apart, orphans=orphans)
