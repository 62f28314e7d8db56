"""A data.yaml, and the checked photos and boxes of one of its splits."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from agrikern.detect.labels import label_path, read_labels, read_lines
from agrikern.detect.photos import DataError, find_photos, photo_size, read_photo
from agrikern.models.grammar import MAX_CLASSES, read_yaml

SPLITS = ("train", "val", "test")
NOTHING = ("", "~", "null", "None", None)


class Sample(NamedTuple):
    path: Path
    size: tuple[int, int]  # width and height
    boxes: Tensor  # [n, 5]: class and corners, as shares of the photo
    cached: Tensor | None = None

    def photo(self, longer_side: int) -> Tensor:
        return read_photo(self.path, longer_side) if self.cached is None else self.cached


class Split(NamedTuple):
    samples: list[Sample]
    dropped: int  # boxes without a size

    def __str__(self) -> str:
        counts = [len(sample.boxes) for sample in self.samples]
        dropped = f", {self.dropped} of no size dropped" if self.dropped else ""
        return f"{len(counts)} images ({counts.count(0)} empty), {sum(counts)} boxes{dropped}"


@dataclass(frozen=True)
class Dataset:
    file: Path
    names: list[str]
    root: str
    entries: dict[str, list[str]]  # of each split: folders, or text files that list photos

    @classmethod
    def read(cls, file: Path) -> "Dataset":
        # Every scalar stays text, so a class may be called `no`, `1.10` or `null`.
        config = read_yaml(file, yaml.BaseLoader)
        try:
            if not isinstance(config, dict):
                raise ValueError("a data.yaml is a mapping with the keys train, val and names")
            entries = {
                split: _texts(split, config[split])
                for split in SPLITS
                if config.get(split) not in NOTHING
            }
            (root,) = [""] if config.get("path") in NOTHING else _texts("path", [config["path"]])
            return cls(file, _names(config), root, entries)
        except ValueError as error:
            raise DataError(f"{file}: {error}") from None

    def _locate(self, entry: str) -> Path:
        """Beside the data.yaml, even for Roboflow's `../train`, or else in the working folder."""
        home, root, path = self.file.parent, _path(self.root), _path(entry)
        for place in (
            home / root / path,
            home / root / path.as_posix().removeprefix("../"),
            root / path,
        ):
            if place.exists():
                return place
        raise DataError(f"{self.file}: {home / root / path} does not exist")

    def photos(self, split: str) -> list[Path]:
        if split not in self.entries:
            raise DataError(f"{self.file}: has no {split} split")
        found: list[Path] = []
        for place in map(self._locate, self.entries[split]):
            found += (
                find_photos(place)
                if place.is_dir()
                else _listed(place, self.file.parent / _path(self.root))
            )
        if not found:
            raise DataError(f"{self.file}: the {split} split has no images")
        return list(dict.fromkeys(path.absolute() for path in found))

    def split(self, name: str, longer_side: int | None = None, cache_bytes: int = 0) -> Split:
        """Reads every label. Given `longer_side`, decodes every photo, and keeps what fits."""
        paths = self.photos(name)
        labels = [read_labels(label_path(path), len(self.names)) for path in paths]
        if not any(label_path(path).exists() for path in paths):
            raise DataError(
                f"{self.file}: no image of {name} has a label file, such as {label_path(paths[0])}"
            )

        def sample(index: int) -> Sample:
            photo = read_photo(paths[index], longer_side) if longer_side else None
            fits = longer_side and 3 * longer_side**2 * (index + 1) <= cache_bytes
            return Sample(
                paths[index], photo_size(paths[index]), labels[index][0], photo if fits else None
            )

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            samples = list(pool.map(sample, range(len(paths))))
        return Split(samples, sum(dropped for _, dropped in labels))


def _path(text: str) -> Path:
    return Path(text.replace("\\", "/")).expanduser()


def _listed(file: Path, root: Path) -> list[Path]:
    paths = []
    for number, line in enumerate(read_lines(file), 1):
        if line.strip():
            places = (home / _path(line.strip()) for home in (file.parent, root, Path()))
            if (path := next((place for place in places if place.is_file()), None)) is None:
                raise DataError(f"{file}, line {number}: {line.strip()[:200]!r} does not exist")
            paths.append(path)
    return paths


def _texts(key: str, value: Any) -> list[str]:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, Sequence) or not all(isinstance(text, str) for text in values):
        raise ValueError(f"{key} must be text, or a list of texts")
    return list(values)


def _names(config: dict[str, Any]) -> list[str]:
    names, count = config.get("names"), config.get("nc")
    if count not in NOTHING and not (
        isinstance(count, str) and count.isdecimal() and 0 < int(count) <= MAX_CLASSES
    ):
        raise ValueError(f"nc must be a whole number from 1 to {MAX_CLASSES}")
    if isinstance(names, dict):
        if names.keys() != set(map(str, range(len(names)))):
            raise ValueError(
                f"the keys of names must be 0 to {len(names) - 1}, got {', '.join(names)[:100]}"
            )
        names = [names[str(index)] for index in range(len(names))]
    elif not names and count not in NOTHING:
        names = list(map(str, range(int(str(count)))))
    if not isinstance(names, list) or not 0 < len(names) <= MAX_CLASSES:
        raise ValueError(f"names must be a list or a mapping of 1 to {MAX_CLASSES} classes")
    if count not in NOTHING and int(str(count)) != len(names):
        raise ValueError(f"nc is {count}, but there are {len(names)} names")
    return _texts("names", names)
