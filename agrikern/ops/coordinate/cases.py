from typing import Any

from torch import Tensor, nn

from agrikern.ops import Activation, CoordinateGate, Norm, coordinate_attention
from agrikern.ops.coordinate.arguments import CONV_FIELDS
from agrikern.parity.case import Call, Case, Shape, pyramid, timed_cases


def case(
    name: str,
    shape: Shape,
    hidden: int = 8,
    activation: Activation | str | None = "hardswish",
    *,
    biases: bool = True,
    norm: bool = True,
) -> Case:
    channels = shape[1]

    def call(self: Any, x: Tensor) -> Tensor:
        gate = CoordinateGate(
            **{name: getattr(self, name) for name in CONV_FIELDS},
            norm=Norm.of(self.bn) if norm else None,
            activation=Activation.of(activation),
        )
        return coordinate_attention(x, gate)

    def module() -> nn.Module:
        return Call(
            call,
            squeeze=(hidden, channels, 1, 1),
            rows=(channels, hidden, 1, 1),
            columns=(channels, hidden, 1, 1),
            squeeze_bias=(hidden,) if biases else None,
            rows_bias=(channels,) if biases else None,
            columns_bias=(channels,) if biases else None,
            bn=nn.BatchNorm2d(hidden) if norm else None,
        )

    return Case(name, module, [shape])


CASES = [
    case("coordinate", (2, 24, 5, 11)),
    case("long-rows-silu", (2, 7, 3, 35), 9, "silu", biases=False),
    case("one-column-no-norm", (1, 71, 18, 1), 33, "relu", norm=False),
    *timed_cases(lambda shape: case("", shape, max(8, shape[1] // 32)), pyramid()),
]
