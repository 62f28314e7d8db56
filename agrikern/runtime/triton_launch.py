"""Launches Triton kernels, and picks the tiles that the memory-bound ones share."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

# 4 warps move 2,048 elements as two 16-byte accesses a thread in half precision.
TILE_ELEMENTS = 2048


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least that is not below n."""
    return 1 << (n - 1).bit_length()


@functools.cache
def is_ampere_or_newer(device: torch.device) -> bool:
    """Older cards have no bfloat16, and tl.dot does not use their tensor cores."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


class Tile(NamedTuple):
    """A block of pixels by channels. It depends on the channels alone, so no size recompiles."""

    pixels: int
    channels: int

    @classmethod
    def of(cls, channels: int, elements: int = TILE_ELEMENTS) -> "Tile":
        # 64 channels of half precision fill one 128-byte line.
        width = min(max(power_of_two(channels), 16), 64)
        return cls(elements // width, width)

    def grid(self, pixels: int, channels: int) -> tuple[int, int]:
        """Pixels go on the first axis, the only one that may pass 65,535 blocks."""
        return ceil_div(pixels, self.pixels), ceil_div(channels, self.channels)


def launch(kernel: Any, grid: tuple[int, ...], on: Tensor, *args: Any, **constants: Any) -> None:
    """Runs a kernel on the device of `on`, in that device's current stream."""
    if on.is_cuda and on.get_device() != torch.cuda.current_device():
        with torch.cuda.device(on.device):
            kernel[grid](*args, **constants)
    else:
        kernel[grid](*args, **constants)
