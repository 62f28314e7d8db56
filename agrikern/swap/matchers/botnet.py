"""BoTNet's MHSA: the YOLO forks' without positions, the usual port's, and the paper's."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

from torch import nn

from agrikern.layers.fusion import Binder, Step
from agrikern.layers.fusion.attention import SelfAttention
from agrikern.layers.fusion.conv_step import ConvStep
from agrikern.ops.attention import Absolute, Relative
from agrikern.swap.matchers.parts import is_pointwise, loose_parameters, modules_of, parts
from agrikern.swap.probe import Kind, prove

OPERATIONS = """
    _scaled_dot_product_flash_attention_for_cpu _softmax add arange bmm constant_pad_nd convolution
    div index mm mul sub zeros
"""


class Variant(NamedTuple):
    convs: tuple[str, ...]
    heads: int
    scale: float
    position: type[Absolute] | type[Relative] | None
    tables: tuple[str, ...]
    size: tuple[int, ...] | None

    def bind(self, block: Any) -> Step:
        position = self.position(*parts(block, self.tables)) if self.position else None
        projection = ConvStep.pointwise(*parts(block, self.convs))
        return SelfAttention(projection, self.heads, self.scale, position, self.size)


def match(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    convs = modules_of(block, nn.Conv2d)
    tables = loose_parameters(block, convs)
    if (
        len(convs) not in (1, 3)
        or len(tables) not in (0, 2)
        or not all(map(is_pointwise, convs.values()))
    ):
        return None
    channels = next(iter(convs.values())).in_channels
    if any(
        conv.weight.shape[:2] != (3 * channels // len(convs), channels) for conv in convs.values()
    ):
        return None
    # Tables fix the size of the map, so such a block is proven at that size, and fused only there.
    position: Any = None
    size: Any = None
    orders = [tuple(tables)]
    if {table.ndim for table in tables.values()} == {5}:
        names = sorted(tables, key=lambda name: tables[name].shape[4])
        position, orders = Absolute, [tuple(names)]
        size = tables[names[0]].shape[3], tables[names[1]].shape[4]
    elif {table.ndim for table in tables.values()} == {2}:
        position, size = Relative, tuple((len(table) + 1) // 2 for table in tables.values())
        orders = list(permutations(tables))
    elif tables:
        return None
    counts = [
        x
        for x in vars(block).values()
        if type(x) is int and 0 < x <= channels and channels % x == 0
    ]

    def variants(seen: Counter[str]) -> Iterator[Binder]:
        for names, heads, order in product(
            permutations(convs), dict.fromkeys([*counts, 1]), orders
        ):
            for scale in (1.0, (channels // heads) ** -0.5):
                yield Variant(names, heads, scale, position, order, size).bind

    kind = Kind(OPERATIONS.split(), lambda batch, *sides: (batch, channels, *(size or sides)))
    return prove(block, method, kind, variants)
