from typing import Any

from torch import Tensor, nn

from agrikern.ops import Activation, Norm, batch_norm_act
from agrikern.parity.case import Call, Case, Shape, pyramid, timed_cases


def case(
    name: str,
    shape: Shape,
    activation: Activation | str | None = "silu",
    residual: bool = False,
    **options: Any,
) -> Case:
    options = {"eps": 1e-3, "momentum": 0.03, **options}

    def call(self: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return batch_norm_act(x, Norm.of(self.bn), activation, residual)

    def module() -> nn.Module:
        return Call(call, bn=nn.BatchNorm2d(shape[1], **options))

    return Case(name, module, [shape] * (1 + residual))


CASES = [
    case("silu-residual", (2, 48, 9, 7), residual=True),
    case("relu-17", (3, 17, 5, 11), "relu"),
    case("leaky-relu-7", (2, 7, 13, 3), Activation("leaky_relu", 0.1)),
    case("gelu-40", (2, 40, 5, 6), "gelu"),
    *(case(kind, (2, 19, 5, 6), kind) for kind in ("relu6", "hardsigmoid", "hardswish", "mish")),
    case("linear-80", (2, 80, 6, 5), None),
    case("no-affine", (2, 15, 4, 9), affine=False),
    case("no-running-statistics", (2, 24, 4, 5), track_running_stats=False),
    case("cumulative-average", (4, 32, 1, 3), momentum=None),
    *timed_cases(lambda shape: case("", shape), pyramid()),
]
