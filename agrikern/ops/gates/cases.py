from typing import Any

from torch import Tensor, nn

from agrikern.ops import ChannelGate, Norm, SpatialGate, cbam
from agrikern.parity.case import Call, Case, Shape, pyramid, timed_cases


def case(
    name: str,
    shape: Shape,
    hidden: int | None,
    size: int | None = 7,
    *,
    biases: bool = False,
    norm: bool = False,
    max_first: bool = False,
    **options: Any,
) -> Case:
    """Without `hidden` the MLP is one layer, and without `size` there is no spatial half."""
    channels = shape[1]

    def call(self: Any, x: Tensor) -> Tensor:
        channel = ChannelGate(self.first, self.first_bias, self.second, self.second_bias, **options)
        state = Norm.of(self.bn) if norm else None
        spatial = (
            SpatialGate(self.weight, self.bias, state, max_first, channel.share_ties)
            if size
            else None
        )
        return cbam(x, channel, spatial)

    def module() -> nn.Module:
        return Call(
            call,
            first=(hidden or channels, channels),
            first_bias=(hidden or channels,) if biases else None,
            second=(channels, hidden) if hidden else None,
            second_bias=(channels,) if biases and hidden else None,
            weight=(1, 2, size, size) if size else None,
            bias=(1,) if size and biases else None,
            bn=nn.BatchNorm2d(1, affine=False) if norm else None,
        )

    return Case(name, module, [shape])


CASES = [
    case("cbam", (2, 80, 9, 11), 10, biases=True),
    case("normed-max-first", (3, 33, 7, 5), 8, norm=True, max_first=True),
    case("leaky-shared-ties", (2, 17, 4, 19), 9, 3, slope=0.1, share_ties=True),
    case("one-layer-mean-only", (2, 40, 6, 6), None, biases=True, with_max=False),
    case("wide", (1, 520, 1, 3), 33, 3),
    case("many-images", (9, 24, 2, 3), 5, 3),
    case("se-hard", (2, 70, 5, 3), 12, None, biases=True, with_max=False, hard_sigmoid=True),
    *timed_cases(lambda shape: case("cbam", shape, max(shape[1] // 16, 1)), pyramid()),
]
