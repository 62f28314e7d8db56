from agrikern.ops import simam
from agrikern.parity.case import Call, Case, Shape


def case(name: str, shape: Shape, regularizer: float = 1e-4) -> Case:
    return Case(name, lambda: Call(lambda _, x: simam(x, regularizer)), [shape])


CASES = [
    case("48", (2, 48, 9, 11)),
    case("odd", (3, 17, 5, 3), 0.3),
    case("one-pixel", (2, 7, 1, 1)),
]
