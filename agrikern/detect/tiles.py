"""Cuts a large photo into overlapping tiles, and joins what was found in them."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from agrikern.models.nms import box_iou

Tile = tuple[int, int, int, int]  # left, top, right, bottom
SAME_OBJECT = 0.5  # IoU of two boxes, within the area that their tiles share
EDGE = 2  # pixels: a box that ends this near a seam was cut by it


def tile_grid(size: tuple[int, int], side: int, overlap: float) -> list[Tile]:
    """Evenly spaced tiles that cover a photo of this width and height, row by row."""
    if side < 32 or not 0 <= overlap <= 0.75:
        raise ValueError(
            f"tile must be at least 32 and overlap from 0 to 0.75, got {side} and {overlap}"
        )

    def spans(length: int) -> list[tuple[int, int]]:
        steps = max(math.ceil((length - side) / math.floor(side * (1 - overlap))), 0)
        starts = [(length - side) * i // steps for i in range(steps + 1)] if steps else [0]
        return [(start, min(start + side, length)) for start in starts]

    return [(x0, y0, x1, y1) for (y0, y1), (x0, x1) in product(spans(size[1]), spans(size[0]))]


def _clipped(boxes: Tensor, area: Sequence[int]) -> Tensor:
    return boxes.clamp(torch.tensor(area[:2]).repeat(2), torch.tensor(area[2:]).repeat(2))


def _sightings(
    tiles: Sequence[Tile], found: Sequence[Tensor]
) -> Iterator[tuple[float, tuple[int, int], tuple[int, int]]]:
    """Pairs of (tile, row) that show one object. Two tiles can only agree on what both see."""
    for i, first in enumerate(tiles):
        for j in range(i + 1, len(tiles)):
            if tiles[j][1] >= first[3]:
                break
            shared = (*map(max, first[:2], tiles[j][:2]), *map(min, first[2:], tiles[j][2:]))
            if shared[0] < shared[2] and len(found[i]) and len(found[j]):
                iou = box_iou(*(_clipped(found[k][:, :4], shared) for k in (i, j)))
                same = (iou > SAME_OBJECT) & (found[i][:, 5, None] == found[j][:, 5])
                for (a, b), value in zip(same.nonzero().tolist(), iou[same].tolist(), strict=True):
                    yield value, (i, a), (j, b)


def merge(tiles: Sequence[Tile], found: Sequence[Tensor]) -> Tensor:
    """One row per object, best first, from each tile's rows in the photo's pixels.

    An object that some tile saw whole gets that box. One that all saw cut gets the box around them.
    """
    groups = {
        (tile, row): {tile: row} for tile, boxes in enumerate(found) for row in range(len(boxes))
    }
    for _, first, second in sorted(_sightings(tiles, found), reverse=True):
        if (
            not groups[first].keys() & groups[second].keys()
        ):  # two boxes of one tile are two objects
            joined = groups[first] | groups[second]
            groups.update(dict.fromkeys(joined.items(), joined))

    outer = (*tiles[0][:2], *tiles[-1][2:])
    rows = [boxes.tolist() for boxes in found]
    objects = []
    for group in {id(group): group for group in groups.values()}.values():
        parts = [rows[tile][row] for tile, row in group.items()]
        whole = [
            part
            for part, tile in zip(parts, group, strict=True)
            if all(
                abs(part[k] - tiles[tile][k]) > EDGE or tiles[tile][k] == outer[k] for k in range(4)
            )
        ]
        x1, y1, x2, y2, scores, labels = zip(*parts, strict=True)
        box = (
            max(whole, key=lambda part: part[4])[:4]
            if whole
            else [min(x1), min(y1), max(x2), max(y2)]
        )
        objects.append([*box, max(scores), labels[0]])
    return torch.tensor(sorted(objects, key=lambda row: -row[4])).view(-1, 6)
