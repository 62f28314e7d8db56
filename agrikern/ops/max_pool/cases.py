from agrikern.ops import max_pool_2x2
from agrikern.parity.case import Call, Case, Shape, timed_cases


def case(name: str, shape: Shape) -> Case:
    return Case(name, lambda: Call(lambda _, x: max_pool_2x2(x)), [shape])


CASES = [
    case("even", (2, 32, 6, 10)),
    case("odd", (3, 17, 7, 5)),
    case("one-window", (2, 7, 2, 3)),
    *timed_cases(
        lambda shape: case("", shape), {"p2": (1, 256, 160, 160), "p4": (4, 1024, 40, 40)}
    ),
]
