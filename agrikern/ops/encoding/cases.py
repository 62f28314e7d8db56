from typing import Any

from torch import Tensor

from agrikern.ops import soft_encoding
from agrikern.parity.case import Call, Case, Shape, pyramid, timed_cases


def case(name: str, shape: Shape, codes: int) -> Case:
    def call(self: Any, x: Tensor) -> Tensor:
        return soft_encoding(x, self.codewords, self.scale)

    return Case(name, lambda: Call(call, codewords=(codes, shape[1]), scale=(codes,)), [shape])


CASES = [
    case("64-codes", (2, 80, 5, 7), 64),
    case("odd", (3, 17, 9, 4), 13),
    case("one-pixel", (2, 7, 1, 1), 3),
    *timed_cases(lambda shape: case("", shape, 64), pyramid()),
]
