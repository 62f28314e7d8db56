"""Finds a block's parts by their types and shapes, since names prove nothing."""

from collections.abc import Iterable
from itertools import pairwise
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from agrikern.swap.probe import Kind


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


def part(block: Any, name: str) -> Any:
    return attrgetter(name)(block)


def one_map(channels: int, operations: str, any_width: bool = False) -> Kind:
    """With `any_width` the channels vary with the batch, so that a branch on them shows too."""
    return Kind(
        operations.split(), lambda batch, *size: (batch, channels + batch * any_width, *size)
    )


def parts(block: Any, names: Iterable[str | None]) -> list[Any]:
    return [None if name is None else part(block, name) for name in names]


def conv_units(block: nn.Module) -> list[tuple[str, str | None]]:
    """Each Conv2d with the BatchNorm2d that was registered next, unless a host has folded it."""
    layers = modules_of(block, nn.Conv2d, nn.BatchNorm2d)
    is_norm = {name: type(layer) is nn.BatchNorm2d for name, layer in layers.items()}
    return [
        (name, after if is_norm.get(after) else None)
        for name, after in pairwise([*layers, ""])
        if not is_norm[name]
    ]


def constants(block: nn.Module, *defaults: float) -> list[float]:
    """Candidates for a number in a block's forward: its own floats, then the usual values."""
    return list(dict.fromkeys([*(x for x in vars(block).values() if type(x) is float), *defaults]))
