"""The layout in which the GPU kernels read a depthwise weight: [size²][channels]."""

from collections.abc import Sequence

from torch import Tensor

SNAPSHOT = "gpu taps"  # the `packed_for` of a Filter whose `packed` has that layout


def tap_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """For a weight of [C, 1, k, k]."""
    channels, _, size, _ = shape
    return 1, size * size * channels, size * channels, channels


def empty_taps(weight: Tensor, like: Tensor) -> Tensor:
    return like.new_empty_strided(weight.shape, tap_strides(weight.shape))


def snapshot(weight: Tensor) -> Tensor:
    return empty_taps(weight, like=weight).copy_(weight)
