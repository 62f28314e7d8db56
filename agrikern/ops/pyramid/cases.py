from agrikern.ops import pyramid_pool
from agrikern.parity.case import Call, Case, Shape, timed_cases


def case(name: str, shape: Shape, sizes: tuple[int, ...], cascade: bool) -> Case:
    return Case(name, lambda: Call(lambda _, x: pyramid_pool(x, sizes, cascade)), [shape])


CASES = [
    case("cascade", (2, 16, 9, 7), (5, 5, 5), cascade=True),
    case("direct", (1, 24, 12, 21), (5, 9, 13), cascade=False),
    case("odd-channels", (2, 7, 5, 6), (3, 5), cascade=True),
    case("one-row", (2, 18, 1, 9), (5, 9, 13), cascade=False),
    case("falling-sizes", (1, 12, 8, 5), (7, 1, 3), cascade=False),
    *timed_cases(
        lambda shape: case("sppf", shape, (5, 5, 5), cascade=True), {"640": (4, 256, 20, 20)}
    ),
    *timed_cases(
        lambda shape: case("sppcspc", shape, (5, 9, 13), cascade=False), {"640": (4, 512, 20, 20)}
    ),
]
