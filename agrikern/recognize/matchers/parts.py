"""Finds a block's parts by their types and shapes, since names prove nothing."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn


def modules_of(block: nn.Module, *types: type) -> dict[str, Any]:
    """Descendants of exactly these types, by name."""
    return {name: m for name, m in block.named_modules() if name and type(m) in types}


def loose_parameters(block: nn.Module, *owners: dict[str, Any]) -> dict[str, Tensor]:
    """The parameters that belong to none of these modules."""
    taken = {name for modules in owners for name in modules}
    return {name: p for name, p in block.named_parameters() if name.rpartition(".")[0] not in taken}


def is_pointwise(module: Any) -> bool:
    """A Linear, or a conv that is one."""
    return module.weight.shape[2:].numel() == 1 and getattr(module, "groups", 1) == 1


def one_map(channels: int) -> Callable[[int, int, int], tuple[int, ...]]:
    return lambda batch, height, width: (batch, channels, height, width)


class Unit(NamedTuple):
    conv: str
    norm: str | None  # None once a host has folded it


def conv_units(block: nn.Module) -> list[Unit]:
    """Each Conv2d with the BatchNorm2d that was registered next."""
    layers = modules_of(block, nn.Conv2d, nn.BatchNorm2d)
    is_norm = {name: type(layer) is nn.BatchNorm2d for name, layer in layers.items()}
    return [
        Unit(name, after if is_norm.get(after) else None)
        for name, after in pairwise([*layers, ""])
        if not is_norm[name]
    ]


def constants(block: nn.Module, *defaults: float) -> list[float]:
    """Candidates for a number in a block's forward: its own floats, then the usual values."""
    return list(dict.fromkeys([*(x for x in vars(block).values() if type(x) is float), *defaults]))
