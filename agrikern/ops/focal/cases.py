from typing import Any

from torch import Tensor

from agrikern.ops import focal_loss
from agrikern.parity.case import Call, Case, Shape, timed_cases


def case(name: str, shape: Shape, **options: Any) -> Case:
    def call(_: object, x: Tensor) -> Tensor:
        z = x.flatten()
        return focal_loss(4 * z, z.detach().roll(1).clamp(0, 1), **options)

    return Case(name, lambda: Call(call), [shape])


CASES = [
    case("focal", (2, 3, 7, 9), pos_weight=1.3),
    case("gamma-half", (1, 5, 11, 3), gamma=0.5, alpha=0.6),
    case("cross-entropy", (3, 1, 13, 17), gamma=0.0, alpha=None),
    *timed_cases(lambda shape: case("objectness", shape), {"640": (16, 3, 84, 100)}),
]
