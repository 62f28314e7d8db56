from agrikern.ops import pyramid_pool
from agrikern.parity.case import Call, Case, Shape


def case(
    name: str, shape: Shape, sizes: tuple[int, ...], cascade: bool, timed: bool = False
) -> Case:
    return Case(name, lambda: Call(lambda _, x: pyramid_pool(x, sizes, cascade)), [shape], timed)


CASES = [
    case("cascade", (2, 16, 9, 7), (5, 5, 5), cascade=True),
    case("direct", (1, 24, 12, 21), (5, 9, 13), cascade=False),
    case("odd-channels", (2, 7, 5, 6), (3, 5), cascade=True),
    case("one-row", (2, 18, 1, 9), (5, 9, 13), cascade=False),
    case("falling-sizes", (1, 12, 8, 5), (7, 1, 3), cascade=False),
    case("sppf-640", (4, 256, 20, 20), (5, 5, 5), cascade=True, timed=True),
    case("sppcspc-640", (4, 512, 20, 20), (5, 9, 13), cascade=False, timed=True),
]
