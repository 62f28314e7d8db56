"""The tiles of the implicit GEMM: as measured on an H100 in half precision, then cut to fit."""

from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from agrikern.runtime.maps import MapSpec
from agrikern.runtime.triton_launch import Card, ceil_div, power_of_two

MIN_SIDE = 16  # of a tensor core's operands
RESERVED_BYTES = 1024  # of shared memory, for barriers and alignment


class Precision(Enum):
    HALF = auto()
    TF32 = auto()
    IEEE = auto()  # fp32 without tensor cores

    @classmethod
    def of(cls, spec: MapSpec) -> "Precision":
        """Follows the setting for cuDNN's convs, which does not apply to the CPU."""
        if spec.dtype.itemsize == 2:
            return cls.HALF
        backends: Any = torch.backends
        allowed = backends.cudnn.conv.fp32_precision == "tf32" and spec.device.type != "cpu"
        return cls.TF32 if allowed else cls.IEEE


class GemmTile(NamedTuple):
    """A program's `rows` by `columns` of a product, and the `depth` that one step adds to it."""

    rows: int
    columns: int
    depth: int
    stages: int

    def shared_bytes(self, precision: Precision) -> int:
        """TF32 has one more copy of the operands: the rounded one."""
        copies = self.stages + (precision is Precision.TF32)
        itemsize = 2 if precision is Precision.HALF else 4
        return copies * (self.rows + self.columns) * self.depth * itemsize + RESERVED_BYTES

    def warps(self, card: Card, has_residual: bool) -> int:
        """With 4, the largest tile leaves a thread no registers for a residual, nor for operands,
        which only Hopper's tensor cores read from shared memory."""
        is_largest = self.rows * self.columns >= 128 * 128
        return 8 if is_largest and (has_residual or card.capability[0] != 9) else 4

    def fitted(self, card: Card, precision: Precision, is_aligned: bool) -> "GemmTile":
        tile = self
        if precision is Precision.IEEE or not is_aligned:
            # A thread holds an operand, or an address, for each value that it reads in a step.
            tile = GemmTile(min(self.rows, 64), min(self.columns, 64), MIN_SIDE, self.stages)
        elif precision is Precision.TF32:
            tile = self._replace(rows=min(self.rows, 64), depth=min(self.depth, 32))
        while tile.shared_bytes(precision) > card.shared_bytes:
            if tile.stages > 2:
                tile = tile._replace(stages=tile.stages - 1)
            else:
                tile = tile._replace(depth=tile.depth // 2)
        return tile


# Pixels by output channels by input channels, from the largest.
CONV_TILES = (
    GemmTile(128, 128, 64, stages=3),
    GemmTile(64, 128, 64, stages=3),
    GemmTile(64, 64, 64, stages=4),
    GemmTile(64, 32, 128, stages=4),
    GemmTile(32, 32, 128, stages=4),
)
BUSY = 0.75  # the share of multiprocessors that a tile must reach


def _side(size: int, most: int) -> int:
    return max(MIN_SIDE, min(most, power_of_two(size)))


def conv_tile(card: Card, pixels: int, channels: int, depth: int) -> GemmTile:
    """The largest that leaves few multiprocessors idle."""
    for tile in CONV_TILES:
        columns = _side(channels, tile.columns)
        if ceil_div(pixels, tile.rows) * ceil_div(channels, columns) >= BUSY * card.multiprocessors:
            break
    return tile._replace(columns=columns, depth=_side(depth, tile.depth))


def weight_gradient_tile(channels: int, depth: int) -> tuple[GemmTile, int]:
    """Output channels by input channels by pixels, and the waves of programs over the card."""
    if channels <= 64:
        return GemmTile(_side(channels, 64), _side(depth, 64), 128, stages=3), 2
    return GemmTile(128, _side(depth, 64), 64, stages=4), 1
