from agrikern.ops import max_pool_2x2
from agrikern.parity.case import Call, Case, Shape


def case(name: str, shape: Shape, timed: bool = False) -> Case:
    return Case(name, lambda: Call(lambda _, x: max_pool_2x2(x)), [shape], timed)


CASES = [
    case("even", (2, 32, 6, 10)),
    case("odd", (3, 17, 7, 5)),
    case("one-window", (2, 7, 2, 3)),
    case("p2", (1, 256, 160, 160), timed=True),
    case("p4", (4, 1024, 40, 40), timed=True),
]
