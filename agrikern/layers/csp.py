"""The residual bottleneck, and the cross-stage block that stacks it."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.layers.conv import Conv


class Bottleneck(Layer):
    """A 1×1 and a 3×3 Conv, plus the input where `shortcut` is set and the widths agree."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        shortcut: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(out_channels * expansion)
        self.cv1 = Conv(in_channels, hidden)
        self.cv2 = Conv(hidden, out_channels, 3, groups=groups)
        self.add = shortcut and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.add else y


class CrossStage(Layer):
    """cv3(m(cv1 x) ‖ cv2 x), where m is any run of blocks that keep `hidden` channels."""

    def __init__(
        self, in_channels: int, out_channels: int, hidden: int, blocks: Iterable[nn.Module]
    ) -> None:
        super().__init__()
        self.cv1 = Conv(in_channels, hidden)
        self.cv2 = Conv(in_channels, hidden)
        self.cv3 = Conv(2 * hidden, out_channels)
        self.m = nn.Sequential(*blocks)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat((self.m(self.cv1(x)), self.cv2(x)), 1))


class C3(CrossStage):
    """A cross-stage block of `repeats` bottlenecks."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        repeats: int = 1,
        shortcut: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
    ) -> None:
        hidden = int(out_channels * expansion)
        blocks = (Bottleneck(hidden, hidden, shortcut, groups, 1.0) for _ in range(repeats))
        super().__init__(in_channels, out_channels, hidden, blocks)
