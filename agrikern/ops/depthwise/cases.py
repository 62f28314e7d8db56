from typing import Any

from torch import Tensor, nn

from agrikern.ops import Activation, Norm, depthwise_bn_act, gated_depthwise
from agrikern.ops.conv.cases import Foldable
from agrikern.parity.case import Call, Case, Shape, pyramid, timed_cases


def case(
    name: str,
    shape: Shape,
    size: int = 5,
    activation: Activation | str | None = "silu",
    *,
    stride: int = 1,
    keep_input: bool = False,
    residual: bool = False,
    norm: bool = True,
) -> Case:
    batch, channels, height, width = shape

    def call(self: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        state = Norm.of(self.bn) if self.bn else None
        return depthwise_bn_act(
            x, self.weight, self.bias, state, activation, residual, stride, keep_input
        )

    def module() -> nn.Module:
        bn = nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03) if norm else None
        return Foldable(
            call, weight=(channels, 1, size, size), bias=None if norm else (channels,), bn=bn
        )

    out = (batch, channels * (1 + keep_input), -(-height // stride), -(-width // stride))
    return Case(name, module, [shape, *[out] * residual])


def _gated(self: Any, x: Tensor, gate: Tensor) -> Tensor:
    return gated_depthwise(x, self.weight, self.bias, gate)


CASES = [
    case("ghost-residual", (2, 24, 7, 10), keep_input=True, residual=True),
    case("ghost-odd", (2, 17, 9, 5), activation=None, keep_input=True),
    case("3x3-stride-2", (2, 72, 9, 12), 3, "relu", stride=2),
    case("5x5-stride-2", (2, 7, 6, 19), stride=2, residual=True),
    case("7x7-bias", (2, 12, 3, 11), 7, Activation("leaky_relu", 0.1), norm=False),
    case("7x7-stride-2", (3, 10, 11, 4), 7, stride=2),
    case("3x3-gelu-two-slabs", (1, 72, 2, 19), 3, "gelu", residual=True),
    *(case(kind, (1, 12, 5, 6), 3, kind) for kind in ("relu6", "hardsigmoid", "hardswish", "mish")),
    Case("gated", lambda: Call(_gated, weight=(20, 1, 7, 7), bias=(20,)), [(2, 20, 6, 9)] * 2),
    *timed_cases(lambda shape: case("ghost", shape, keep_input=True), pyramid(width=0.5)),
]
