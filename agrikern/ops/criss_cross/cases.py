from typing import Any

from torch import Tensor

from agrikern.ops import criss_cross_attention
from agrikern.ops.bifpn.cases import plus_rows
from agrikern.ops.criss_cross.projection import Stacked
from agrikern.parity.case import Call, Case, Shape, pyramid, timed_cases


def case(name: str, shape: Shape, depth: int, whole: bool = True) -> Case:
    """`whole` adds γ and the residual."""

    def call(self: Any, q: Tensor, k: Tensor, v: Tensor, residual: Tensor | None = None) -> Tensor:
        return criss_cross_attention(q, k, v, self.gamma, residual)

    shapes = [(shape[0], depth, *shape[2:])] * 2 + [shape] * (1 + whole)
    return Case(name, lambda: Call(call, gamma=(1,) if whole else None), shapes)


def with_projection(plain: Case) -> Case:
    """Also a filter and a bias that are stacked as the layer's are, into 80 rows with gaps."""

    def call(self: Any, *maps: Tensor) -> Tensor:
        weight = Stacked([self.query, self.key, self.value], rows=(8, 8, 64)).run()
        bias = Stacked([self.query_bias, None, self.value_bias], rows=(8, 8, 64)).run()
        return plus_rows(plus_rows(self.plain(*maps), weight.to(maps[0].dtype)), bias[:, None])

    def module() -> Call:
        narrow = (5, 40, 1, 1)
        filters = {"query": narrow, "key": narrow, "value": (64, 40, 1, 1)}
        return Call(call, plain=plain.module(), query_bias=(5,), value_bias=(64,), **filters)

    return Case(plain.name, module, plain.shapes)


CASES = [
    with_projection(case("non-square", (2, 80, 5, 7), 16)),
    case("long-rows", (1, 17, 3, 37), 3, whole=False),
    case("long-columns", (1, 24, 35, 2), 5, whole=False),
    case("several-tiles", (1, 8, 2, 67), 40, whole=False),
    case("widest-tile", (1, 40, 66, 2), 8, whole=False),
    case("one-row", (2, 15, 1, 9), 7, whole=False),
    case("one-column", (2, 8, 6, 1), 1, whole=False),
    *timed_cases(lambda shape: case("", shape, max(shape[1] // 8, 1)), pyramid()),
]
