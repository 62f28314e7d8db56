"""Pairs targets with the cells and anchors that must predict them, for all levels at once."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The centre cell, then its left, upper, right and lower neighbours.
SHIFTS = ((0.0, 0.0), (0.5, 0.0), (0.0, 0.5), (-0.5, 0.0), (0.0, -0.5))


class Grids(NamedTuple):
    """The levels' shapes, on the device. A row is one anchor of one cell of one image."""

    sizes: Tensor  # [levels, 2]: width and height, as integers
    first_rows: Tensor  # [levels], counting through all levels
    shifts: Tensor

    @staticmethod
    @functools.lru_cache(maxsize=64)
    @torch.inference_mode(False)
    def of(shapes: tuple[torch.Size, ...], device: torch.device) -> "Grids":
        """From the shapes [B, A, H, W, F]. Cached, since a copy to a GPU cannot be captured."""
        rows = torch.tensor([0, *(shape[:4].numel() for shape in shapes[:-1])]).cumsum(0)
        sizes = torch.tensor([(shape[3], shape[2]) for shape in shapes])
        return Grids(sizes.to(device), rows.to(device), torch.tensor(SHIFTS, device=device))


class Matches(NamedTuple):
    """One entry each, in the hosts' order: by level, neighbour, anchor and target."""

    level: Tensor
    anchor: Tensor
    target: Tensor
    cell: Tensor  # [n, 2]: column and row
    row: Tensor  # within its level
    counts: Sequence[int]  # of each level's entries
    valid: Tensor | None  # None if all are

    def only(self, kept: Tensor) -> "Matches":
        """Given a mask. On a GPU, this waits for it."""
        index = kept.nonzero()[:, 0]
        level, *others = (field[index] for field in self[:5])
        counts = torch.bincount(level, minlength=len(self.counts)).tolist()
        return Matches(level, others[0], others[1], others[2], others[3], counts, None)


def match(
    targets: Tensor, anchors: Tensor, grids: Grids, ratio_limit: float, compact: bool
) -> Matches:
    """`targets` is [T, 6] and `anchors` [levels, A, 2] in cells.

    Unless `compact`, all 5·A·T pairs of each level are kept beside a mask, so that no size depends
    on a value and a GPU is never waited for.
    """
    sizes = grids.sizes[:, None]
    centers = targets[:, 2:4] * sizes  # [levels, T, 2]
    ratios = (targets[:, 4:6] * sizes)[:, None] / anchors[:, :, None]
    fits = torch.maximum(ratios, 1 / ratios).amax(3) < ratio_limit  # [levels, A, T]
    edges = torch.cat((centers, sizes - centers), 2)
    near = ((edges % 1 < 0.5) & (edges > 1)).mT
    wanted = torch.cat((near.new_ones((len(near), 1, len(targets))), near), 1)
    pairs = wanted[:, :, None] & fits[:, None]
    if compact:
        index = pairs.nonzero().unbind(1)
        counts = pairs.sum((1, 2, 3)).tolist()
    else:
        ranges = [torch.arange(n, device=targets.device) for n in pairs.shape]
        index = torch.cartesian_prod(*ranges).unbind(1)
        counts = [pairs[0].numel()] * len(pairs)
    level, shift, anchor, target = index
    size = grids.sizes.index_select(0, level)
    center = centers.flatten(0, 1).index_select(0, level * len(targets) + target)
    cell = torch.minimum(
        (center - grids.shifts.index_select(0, shift)).long().clamp_(min=0), size - 1
    )
    plane = targets[:, 0].long().index_select(0, target) * anchors.shape[1] + anchor
    row = (plane * size[:, 1] + cell[:, 1]) * size[:, 0] + cell[:, 0]
    return Matches(level, anchor, target, cell, row, counts, None if compact else pairs.flatten())


def corners(center: Tensor, size: Tensor) -> Tensor:
    return torch.cat((center - size / 2, center + size / 2), 1)


def predicted_boxes(logits: Tensor, matches: Matches, anchors: Tensor) -> Tensor:
    """Corners in cells, from each match's own cell."""
    center, size = (2 * logits[:, :4].sigmoid()).split(2, 1)
    anchor = anchors.flatten(0, 1).index_select(
        0, matches.level * anchors.shape[1] + matches.anchor
    )
    return corners(center - 0.5, size.square() * anchor)
