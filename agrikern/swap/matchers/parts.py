"""Finds a block's parts by their types and shapes, since names prove nothing."""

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


def one_map(channels: int, operations: str) -> Kind:
    return Kind(operations.split(), lambda batch, height, width: (batch, channels, height, width))
