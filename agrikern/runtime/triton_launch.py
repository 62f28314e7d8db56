"""Launches Triton kernels, and picks the tiles that the memory-bound ones share."""

import functools
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.runtime.maps import MapSpec

# 4 warps move 2,048 elements as two 16-byte accesses a thread in half precision.
TILE_ELEMENTS = 2048
MULTIPROCESSORS = 132  # of an H100
TARGET_BLOCKS = 512  # about four for each
MAX_IMAGE_SPANS = 64
VECTOR = 8  # half-precision values in a 16-byte access
OPTIONS = ("num_warps", "num_stages")  # what Triton takes beside a kernel's arguments
MAX_HANDLES = 64  # of one kernel and grid


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least that is not below n."""
    return 1 << (n - 1).bit_length()


def pixels_of(spec: MapSpec) -> int:
    batch, _, height, width = spec.shape
    return batch * height * width


def alignment(*sizes: int) -> int:
    """The largest of 1, 2, 4 and 8 that divides them all. See `triton_common.multiple_of`."""
    return math.gcd(VECTOR, *sizes)


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one block may ask for
    capability: tuple[int, int]


# For tensors that are on no card: those of Triton's interpreter, and meta tensors.
ASSUMED_CARD = Card(MULTIPROCESSORS, shared_bytes=227 * 1024, capability=(9, 0))


def card_of(device: torch.device) -> Card:
    return _read_card(device) if device.type == "cuda" else ASSUMED_CARD


@functools.cache
def _read_card(device: torch.device) -> Card:
    properties: Any = torch.cuda.get_device_properties(device)
    return Card(
        multiprocessors=properties.multi_processor_count,
        shared_bytes=properties.shared_memory_per_block_optin,
        capability=(properties.major, properties.minor),
    )


def is_ampere_or_newer(device: torch.device) -> bool:
    """Older cards have no bfloat16, and tl.dot does not use their tensor cores."""
    return card_of(device).capability >= (8, 0)


class Tile(NamedTuple):
    """A block of pixels by channels. A kernel has two at most, so that few sizes recompile it."""

    pixels: int
    channels: int

    @classmethod
    def of(cls, channels: int, elements: int = TILE_ELEMENTS) -> "Tile":
        # 64 channels of half precision fill one 128-byte line.
        width = min(max(power_of_two(channels), 16), 64)
        return cls(elements // width, width)

    @classmethod
    def filling(cls, shape: torch.Size, elements: int = TILE_ELEMENTS) -> "Tile":
        """Smaller for a map that would leave multiprocessors idle, such as P5 at batch 1."""
        is_small = shape.numel() < MULTIPROCESSORS * elements
        return cls.of(shape[1], TILE_ELEMENTS // 4 if is_small else elements)

    def grid(self, pixels: int, channels: int) -> tuple[int, int]:
        """Pixels go on the first axis, the only one that may pass 65,535 blocks."""
        return ceil_div(pixels, self.pixels), ceil_div(channels, self.channels)

    def image_grid(self, x: Tensor) -> tuple[int, int]:
        """The same where no block may straddle two images."""
        blocks, across = self.grid(x.shape[2] * x.shape[3], x.shape[1])
        return len(x) * blocks, across


class Spans(NamedTuple):
    """Cuts each image into spans of whole tiles, for sums over an image without atomics."""

    count: int  # type: ignore[assignment]
    pixels: int
    grid: tuple[int, int]
    blocks: dict[str, int]

    @classmethod
    def of(cls, x: Tensor) -> "Spans":
        batch, channels, height, width = x.shape
        tile = Tile.of(channels)
        tiles, across = tile.grid(height * width, channels)
        pixels = (
            ceil_div(tiles, min(ceil_div(TARGET_BLOCKS, batch * across), MAX_IMAGE_SPANS))
            * tile.pixels
        )
        count = ceil_div(height * width, pixels)
        return cls(
            count,
            pixels,
            (batch * count, across),
            {"BLOCK_P": tile.pixels, "BLOCK_C": tile.channels},
        )


def _specialization(value: Any) -> Any:
    """At least all that Triton compiles a kernel for."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16
    return tuple(map(_specialization, value)) if type(value) is tuple else value


class BoundKernel:
    """A kernel with its grid and `constants` chosen. A call gives its other arguments, in order.

    `num_warps` and `num_stages` may be among the constants.
    It keeps the compiled handles, which launch in half the time that `kernel[grid](...)` takes.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: torch.device, /, **constants: Any
    ) -> None:
        self._kernel = kernel
        self._grid = (*grid, 1, 1)[:3]
        self._device = device.index if device.type == "cuda" else None
        self._options = {name: constants.pop(name) for name in OPTIONS if name in constants}
        self._constants = tuple(constants.values())
        given = [name for name in kernel.arg_names if name not in constants] + list(constants)
        self._in_order = itemgetter(*map(given.index, kernel.arg_names))
        self._handles: dict[Any, Callable[..., None]] = {}

    def __call__(self, *given: Any) -> None:
        """Runs in the current stream of the kernel's device."""
        if self._device is not None and self._device != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                self(*given)
            return
        arguments = self._in_order(given + self._constants)
        key = tuple(
            [
                (x.dtype, x.data_ptr() % 16)
                if isinstance(x, Tensor)
                else _specialization(x)
                if type(x) is tuple
                else x
                for x in given
            ]
        )
        if handle := self._handles.get(key):
            handle(*arguments)
        elif compiled := self._kernel[self._grid](*arguments, **self._options):
            # The interpreter gives none.
            if len(self._handles) >= MAX_HANDLES:
                self._handles.clear()
            self._handles[key] = compiled[self._grid]


_bound = functools.lru_cache(maxsize=4096)(BoundKernel)


def launch(kernel: Any, grid: tuple[int, ...], on: Tensor, *args: Any, **constants: Any) -> None:
    """Runs a kernel on the device of `on`. For a launcher that no plan binds."""
    named = {name: x for name, x in constants.items() if name.isupper() or name in OPTIONS}
    rest = [constants[name] for name in kernel.arg_names[len(args) :] if name not in named]
    _bound(kernel, grid, on.device, **named)(*args, *rest)
