"""A data.yaml, and the checked photos and boxes of one of its splits."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from agrikern.detect.folders import count_skipped, list_folder, phrases
from agrikern.detect.label_files import find_label_files, label_folder
from agrikern.detect.labels import Labels, cleaned, read_labels, read_lines
from agrikern.detect.photos import DataError, decode_photo, read_photo
from agrikern.models.grammar import MAX_CLASSES, read_yaml

SPLITS = ("train", "val", "test")
SYNONYMS = {"valid": "val", "validation": "val"}
KEYS = {*SPLITS, "path", "names", "nc", "kpt_shape"}
NOTHING = ("", "~", "null", "Null", "NULL", "None", None)


class Sample(NamedTuple):
    path: Path
    size: tuple[int, int]  # width and height
    boxes: Tensor  # [n, 5]: class and corners, as shares of the photo
    cached: Tensor | None = None

    def photo(self, longer_side: int) -> Tensor:
        return read_photo(self.path, longer_side) if self.cached is None else self.cached


class Split(NamedTuple):
    samples: list[Sample]
    notes: Counter[str]  # what was changed or left out; each key follows its count

    def __str__(self) -> str:
        counts = [len(sample.boxes) for sample in self.samples]
        totals = f"{len(counts)} images ({counts.count(0)} empty), {sum(counts)} boxes"
        return ", ".join([totals, *phrases(self.notes)])


class _Loader(yaml.BaseLoader):
    """Every scalar stays text, so a class may be called `no`, `1.10` or `null`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep=True)
        for key, value in node.value:
            if self.construct_object(value, deep=True) != mapping[key.value]:
                raise ValueError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
        return mapping


@dataclass(frozen=True)
class Dataset:
    file: Path
    names: list[str]
    root: str
    entries: dict[str, list[str]]  # of each split: folders, or text files that list photos
    keypoint_values: int  # after each box of a pose dataset
    from_roboflow: bool

    @classmethod
    def read(cls, file: Path) -> "Dataset":
        content = read_yaml(file, _Loader)
        try:
            config = _config(content)
            (root,) = _texts("path", [config.get("path", "")])
            return cls(
                file=file,
                names=_names(config),
                root=root,
                entries={name: _texts(name, config[name]) for name in SPLITS if name in config},
                keypoint_values=_keypoint_values(config),
                from_roboflow="roboflow" in config,
            )
        except ValueError as error:
            raise DataError(f"{file}: {error}") from None

    def _locate(self, entry: str) -> Path:
        """The working folder plays no part, so a data.yaml means the same from anywhere."""
        home = self.file.parent
        root = _path(self.root)
        path = _path(entry)
        # Roboflow writes `../train` or `name-1/train` for the `train` beside the data.yaml.
        prefix = r"^(\.\.|[^/]+-\d+)/" if self.from_roboflow else r"^\.\./"
        exported = home / root / re.sub(prefix, "", path.as_posix())
        places = list(_readings(home, root / path))
        places.insert(0 if self.from_roboflow and ".." in path.parts else len(places), exported)
        for place in places:
            if place.exists():
                return place.absolute()
        raise DataError(
            f"{self.file}: {(home / root / path).absolute()} does not exist; paths start from the "
            "data.yaml's folder, or from its `path`"
        )

    def _photos(self, split: str) -> tuple[list[Path], Counter[str]]:
        if split not in self.entries:
            raise DataError(f"{self.file}: has no {split} split")
        found: list[Path] = []
        notes = Counter[str]()
        for place in map(self._locate, self.entries[split]):
            if place.is_dir():
                listing = list_folder(place)
                photos = listing.photos
                notes += count_skipped(listing.others, listing.runs)
            else:
                photos = _listed(place, home=self.file.parent, root=_path(self.root))
            if not photos:
                problem = f"{self.file}: {place}, of the {split} split, has no images"
                raise DataError(", ".join([problem, *phrases(notes)]))
            found += photos
        if not found:
            raise DataError(f"{self.file}: the {split} split has no images")
        return list(dict.fromkeys(path.absolute() for path in found)), notes

    def _labels(self, photos: Sequence[Path]) -> tuple[list[Labels], Counter[str]]:
        """A photo without a label file is background, but a folder without any is a fault."""
        folders = defaultdict(list)
        for photo in filter(Path.is_file, photos):  # decoding names the fault of any other
            folders[photo.parent].append(photo)
        files: dict[Path, Path] = {}
        notes = Counter[str]()
        for folder, wanted in folders.items():
            found = find_label_files(folder, wanted)
            if not found.by_photo:
                raise DataError(
                    f"{self.file}: no image in {folder} has a label file, such as "
                    f"{label_folder(folder) / wanted[0].stem}.txt; if they are all background, "
                    "create that file empty"
                )
            files |= found.by_photo
            notes["label file(s) without a photo"] += len(found.orphans)
        labels = [
            read_labels(files[photo], len(self.names), keypoint_values=self.keypoint_values)
            if photo in files
            else cleaned([])
            for photo in photos
        ]
        if 2 * sum(own.like_poses for own in labels) > sum(own.polygons for own in labels):
            raise DataError(
                f"{self.file}: the labels look like boxes with keypoints, not like polygons; add "
                "kpt_shape: [keypoints, values of each]"
            )
        return labels, sum((own.notes for own in labels), Counter[str]()) + notes

    def split(self, name: str, longer_side: int | None = None, cache_bytes: int = 0) -> Split:
        """Checks every label and photo. Keeps the photos that fit, resized to `longer_side`."""
        paths, photo_notes = self._photos(name)
        labels, label_notes = self._labels(paths)

        def sample(index: int) -> Sample:
            decoded = decode_photo(paths[index], longer_side or 1)
            fits = longer_side and 3 * longer_side**2 * (index + 1) <= cache_bytes
            return Sample(
                path=paths[index],
                size=decoded.size,
                boxes=labels[index].boxes,
                cached=decoded.photo if fits else None,
            )

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            samples = list(pool.map(sample, range(len(paths))))
        return Split(samples=samples, notes=label_notes + photo_notes)


def _path(text: str) -> Path:
    return Path(text.replace("\\", "/")).expanduser()


def _readings(home: Path, path: Path) -> Iterator[Path]:
    """`path` from `home`, and then from above it if `path` begins with the name of `home`."""
    yield home / path
    downward = Path(*dropwhile(lambda part: part == "..", path.parts))
    for folder in dict.fromkeys((Path(os.path.abspath(home)), home.resolve())):
        for above in folder.parents:
            if downward.is_relative_to(folder.relative_to(above)):
                yield above / downward


def _listed(file: Path, home: Path, root: Path) -> list[Path]:
    """Each line starts from the list's folder, or else as the paths of the data.yaml do."""

    def places(text: str) -> Iterator[Path]:
        # macOS stores accents apart from their letters, and other systems do not.
        spellings = (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
        for path in map(_path, spellings):
            yield from (file.parent / path, home / root / path)
            yield from _readings(file.parent, path)
            yield from _readings(home, root / path)

    paths = []
    for number, line in enumerate(read_lines(file), 1):
        if text := line.strip().strip('"'):  # Windows copies a path with quotes
            path = next((place for place in places(text) if place.is_file()), None)
            if path is None:
                raise DataError(
                    f"{file}, line {number}: {text[:200]!r} does not exist; paths start from the "
                    "list's folder, or from the data.yaml's"
                )
            paths.append(path)
    return paths


def _config(content: Any) -> dict[str, Any]:
    """The keys that have a value, in their usual spelling."""
    if not isinstance(content, dict):
        raise ValueError("a data.yaml is a mapping with the keys train, val and names")
    config: dict[str, Any] = {}
    for spelling, value in content.items():
        key = spelling.strip().lower()
        key = SYNONYMS.get(key, key)
        if value not in NOTHING and config.setdefault(key, value) != value and key in KEYS:
            raise ValueError(f"{key} is given twice, once as {spelling}")
    return config


def _keypoint_values(config: dict[str, Any]) -> int:
    match config.get("kpt_shape"):
        case None:
            return 0
        case [str(count), "2" | "3" as values] if count.isdecimal():
            return int(count) * int(values)
    raise ValueError(f"kpt_shape must be [keypoints, 2 or 3], got {config['kpt_shape']}")


def _texts(key: str, value: Any) -> list[str]:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, Sequence) or not all(isinstance(text, str) for text in values):
        raise ValueError(f"{key} must be text, or a list of texts")
    return list(values)


def _names(config: dict[str, Any]) -> list[str]:
    names = config.get("names")
    count = config.get("nc")
    if count is not None and not (
        isinstance(count, str) and count.isdecimal() and 0 < int(count) <= MAX_CLASSES
    ):
        raise ValueError(f"nc must be a whole number from 1 to {MAX_CLASSES}")
    if isinstance(names, dict):
        if names.keys() != set(map(str, range(len(names)))):
            raise ValueError(
                f"the keys of names must be 0 to {len(names) - 1}, got {', '.join(names)[:100]}"
            )
        names = [names[str(index)] for index in range(len(names))]
    elif not names and count is not None:
        names = list(map(str, range(int(str(count)))))
    if not isinstance(names, list) or not 0 < len(names) <= MAX_CLASSES:
        raise ValueError(f"names must be a list or a mapping of 1 to {MAX_CLASSES} classes")
    if count is not None and int(str(count)) != len(names):
        raise ValueError(f"nc is {count}, but there are {len(names)} names")
    return [name.replace("\N{NO-BREAK SPACE}", " ") for name in _texts("names", names)]
