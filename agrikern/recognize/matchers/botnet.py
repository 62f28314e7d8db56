"""BoTNet's MHSA: the YOLO forks' without positions, the usual port's, and the paper's."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

from torch import Tensor, nn

from agrikern.ops.attention import Absolute, Relative, self_attention
from agrikern.recognize.matchers.parts import is_pointwise, loose_parameters, modules_of, one_map
from agrikern.recognize.matchers.pieces import Projection
from agrikern.recognize.proposal import Proposal, Proven, Seen
from agrikern.recognize.scope import Scope

OPERATIONS = """
    _scaled_dot_product_flash_attention_for_cpu _softmax add arange bmm constant_pad_nd convolution
    div index mm mul sub zeros
"""


def attention(qkv: Tensor, *tables: Tensor, heads: int, scale: float, position: Any) -> Tensor:
    q, k, v = qkv.chunk(3, 1)
    return self_attention(q, k, v, heads, scale, position(*tables) if position else None)


class Variant(NamedTuple):
    convs: tuple[str, ...]
    heads: int
    scale: float
    position: type[Absolute] | type[Relative] | None
    tables: tuple[str, ...]

    def emit(self, scope: Scope, x: Any) -> Any:
        qkv = scope.add(Projection.of(scope, *self.convs).applied_to(x))
        tables = map(scope.weight, self.tables)
        return scope.torch(
            attention, qkv, *tables, heads=self.heads, scale=self.scale, position=self.position
        )


def match(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    convs = modules_of(block, nn.Conv2d)
    tables = loose_parameters(block, convs)
    if arity or len(convs) not in (1, 3) or len(tables) not in (0, 2):
        return
    channels = next(iter(convs.values())).in_channels
    shape = (3 * channels // len(convs), channels)
    if not all(is_pointwise(conv) and conv.weight.shape[:2] == shape for conv in convs.values()):
        return
    divisors = [x for x in vars(block).values() if type(x) is int and x > 0 and channels % x == 0]

    def variants(
        position: Any, orders: list[tuple[str, ...]], size: Any, seen: Seen
    ) -> Iterator[Proven]:
        # Only our own reference is known to cut off the offsets that pass its tables.
        if tables and size is None and not seen.calls_references:
            return
        for names, heads, order in product(
            permutations(convs), dict.fromkeys([*divisors, 1]), orders
        ):
            for scale in (1.0, (channels // heads) ** -0.5):
                yield Proven("mhsa", Variant(names, heads, scale, position, order).emit, size)

    def proposal(position: Any, orders: list[tuple[str, ...]], size: Any = None) -> Proposal:
        """Tables fix the size of the map, so such a block is proven at that size alone."""
        shapes = (lambda batch, *_: (batch, channels, *size)) if size else one_map(channels)
        found = partial(variants, position, orders, size)
        return Proposal(OPERATIONS, shapes, found, has_one_size=bool(size))

    ranks = {table.ndim for table in tables.values()}
    if not tables:
        yield proposal(None, [()])
    elif ranks == {5}:
        rows, columns = sorted(tables, key=lambda name: tables[name].shape[4])
        yield proposal(
            Absolute, [(rows, columns)], (tables[rows].shape[3], tables[columns].shape[4])
        )
    elif ranks == {2}:
        orders = list(permutations(tables))
        yield proposal(Relative, orders)
        yield proposal(Relative, orders, tuple((len(table) + 1) // 2 for table in tables.values()))
