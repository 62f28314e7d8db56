from agrikern.ops import efficient_channel_attention
from agrikern.parity.case import Call, Case, Shape, pyramid, timed_cases


def case(name: str, shape: Shape, size: int = 3, bias: bool = False) -> Case:
    def module() -> Call:
        return Call(
            lambda self, x: efficient_channel_attention(x, self.weight, self.bias),
            weight=(1, 1, size),
            bias=(1,) if bias else None,
        )

    return Case(name, module, [shape])


CASES = [
    case("eca", (2, 40, 9, 11), bias=True),
    case("odd", (3, 71, 2, 3), 5),
    case("more-taps-than-channels", (2, 3, 4, 1), 9),
    *timed_cases(lambda shape: case("", shape), pyramid()),
]
