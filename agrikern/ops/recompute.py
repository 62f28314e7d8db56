"""Keeps one map per layer for backward, where PyTorch keeps three.

A layer's output is act(norm(z)), and its own backward keeps z anyway. So the layer gives a recipe,
and a reader that would save the output saves the recipe's tensors instead. That costs one more pass
in backward.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from torch import Tensor

from agrikern.runtime.maps import MapSpec

# A function and its arguments, which give a map again.
Recipe = tuple[Callable[..., Tensor], tuple[Tensor | None, ...]]
# How `unpack` reads what `pack` gave: each map's function, or None, and its number of tensors.
Packing = list[tuple[Callable[..., Tensor] | None, int]]

# On a GPU a smaller map costs more in launches than its memory is worth.
MIN_GPU_ELEMENTS = 1 << 22


def is_worth_recomputing(spec: MapSpec) -> bool:
    return spec.device.type == "cpu" or prod(spec.shape) >= MIN_GPU_ELEMENTS


def pack(maps: Sequence[Tensor], recipes: Sequence[Recipe | None]) -> tuple[list[Any], Packing]:
    """The tensors to save in place of these maps."""
    tensors: list[Any] = []
    packing: Packing = []
    for x, recipe in zip(maps, recipes, strict=True):
        function, arguments = recipe or (None, (x,))
        tensors += arguments
        packing.append((function, len(arguments)))
    return tensors, packing


def unpack(tensors: Sequence[Any], packing: Packing) -> list[Tensor]:
    maps = []
    start = 0
    for function, count in packing:
        maps.append(function(*tensors[start : start + count]) if function else tensors[start])
        start += count
    return maps


def are_recomputed(packing: Packing) -> list[bool]:
    """Which of `unpack`'s maps are new, and so the caller's to overwrite."""
    return [function is not None for function, _ in packing]
