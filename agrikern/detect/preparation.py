"""Writes YOLO datasets, and slices one into tiles."""

import os
import random
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from agrikern.detect.dataset import Sample, Split
from agrikern.detect.labels import write_labels
from agrikern.detect.photos import as_image, read_photo
from agrikern.detect.tiles import Tile, tile_grid

MIN_VISIBLE = 0.25  # of the most that a tile could show of a box, so that some tile keeps it
MAX_STEM_BYTES = 200  # a file name has 255, and gets suffixes


@dataclass(frozen=True)
class Slicing:
    side: int
    overlap: float = 0.2
    keep_empty: float = 0.1  # the share of the training tiles without a box that stays
    seed: int = 0


def unique_stems(paths: Sequence[Path]) -> list[str]:
    """File names for one flat folder, also where the file system ignores case."""
    stems = []
    uses = dict[str, int]()
    for path in paths:
        stem = wanted = os.fsencode(path.stem)[:MAX_STEM_BYTES].decode(errors="ignore") or "photo"
        while stem.lower() in uses:
            uses[wanted.lower()] += 1
            stem = f"{wanted}-{uses[wanted.lower()]}"
        uses[stem.lower()] = 1
        stems.append(stem)
    return stems


def boxes_in(tile: Tile, boxes: Tensor) -> Tensor | None:
    """From class and corners in pixels to shares of the tile. None if it holds only slivers."""
    low, high = torch.tensor(tile).view(2, 2).repeat(1, 2)
    shown = boxes[:, 1:].clamp(low, high)
    area = (shown[:, 2:] - shown[:, :2]).prod(1)
    most = torch.minimum(boxes[:, 3:] - boxes[:, 1:3], (high - low)[:2]).prod(1)
    stays = (area > 0) & (area >= MIN_VISIBLE * most)
    if area.any() and not stays.any():
        return None
    return torch.cat((boxes[:, :1], (shown - low) / (high - low)), 1)[stays]


def _write_tiles(sample: Sample, stem: str, split: str, slicing: Slicing, root: Path) -> int:
    photo = read_photo(sample.path)
    rng = random.Random(f"{slicing.seed} {stem}")
    boxes = sample.boxes * torch.tensor((1, *sample.size * 2))
    count = 0
    for tile in tile_grid(sample.size, slicing.side, slicing.overlap):
        left, top, right, bottom = tile
        inside = boxes_in(tile, boxes)
        # Scores stay honest only if validation keeps all of its background.
        if inside is None or not (
            len(inside) or split != "train" or rng.random() < slicing.keep_empty
        ):
            continue
        name = f"{stem}_{left}_{top}"
        count += 1
        as_image(photo[:, top:bottom, left:right]).save(
            root / "images" / split / f"{name}.jpg", quality=95, subsampling=0
        )
        write_labels(root / "labels" / split / f"{name}.txt", inside)
    return count


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """The folder appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already exists; choose a new folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".agrikern-", dir=folder.parent) as holder:
        (staging := Path(holder) / "dataset").mkdir()
        yield staging
        staging.replace(folder)


def write_dataset(
    splits: dict[str, Split],
    names: Sequence[str],
    folder: Path,
    slicing: Slicing | None,
    progress: Callable[[Iterable[Any], int, str], Iterable[Any]],
) -> dict[str, int]:
    """Returns the number of images in each split. A photo's tiles all stay in its split."""
    counts = dict.fromkeys(splits, 0)
    with _staged(folder.resolve()) as root:
        for name, (samples, _) in splits.items():
            for kind in ("images", "labels"):
                (root / kind / name).mkdir(parents=True)
            stems = unique_stems([sample.path for sample in samples])
            for sample, stem in progress(zip(samples, stems, strict=True), len(samples), name):
                if slicing:
                    counts[name] += _write_tiles(sample, stem, name, slicing, root)
                else:
                    shutil.copyfile(
                        sample.path, root / "images" / name / f"{stem}{sample.path.suffix}"
                    )
                    write_labels(root / "labels" / name / f"{stem}.txt", sample.boxes)
                    counts[name] += 1
        config = {name: f"images/{name}" for name in splits} | {
            "nc": len(names),
            "names": list(names),
        }
        (root / "data.yaml").write_bytes(
            yaml.safe_dump(config, encoding="utf-8", allow_unicode=True, sort_keys=False)
        )
    return counts
