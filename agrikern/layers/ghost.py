"""Depthwise and Ghost convolutions, and the blocks built of them."""

import math

import torch
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.layers.conv import Conv, Size
from agrikern.layers.csp import CrossStage


class DWConv(Conv):
    """A Conv with as many groups as its widths allow."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        dilation: int = 1,
        activation: bool | nn.Module | None = True,
    ) -> None:
        groups = math.gcd(in_channels, out_channels)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, None, groups, dilation, activation
        )


class GhostConv(Layer):
    """Half the channels from a Conv, and the other half from a depthwise 5×5 Conv of those."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        groups: int = 1,
        activation: bool | nn.Module | None = True,
    ) -> None:
        super().__init__()
        if out_channels % 2 or out_channels < 2:
            raise ValueError(
                f"GhostConv needs an even number of output channels, got {out_channels}"
            )
        half = out_channels // 2
        self.cv1 = Conv(
            in_channels, half, kernel_size, stride, groups=groups, activation=activation
        )
        self.cv2 = DWConv(half, half, 5, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        half = self.cv1(x)
        return torch.cat((half, self.cv2(half)), 1)


class GhostBottleneck(Layer):
    """Two Ghost convs and a shortcut. At stride 2, each path has a depthwise conv."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
    ) -> None:
        super().__init__()
        if stride not in (1, 2) or (stride == 1 and in_channels != out_channels):
            raise ValueError(
                "GhostBottleneck needs stride 2, or stride 1 and equal widths, "
                f"got stride {stride} from {in_channels} to {out_channels} channels"
            )
        if out_channels % 4:
            raise ValueError(
                f"GhostBottleneck needs output channels divisible by 4, got {out_channels}"
            )

        def down(channels: int) -> nn.Module:
            return DWConv(channels, channels, kernel_size, 2, activation=False)

        hidden = out_channels // 2
        self.conv = nn.Sequential(
            GhostConv(in_channels, hidden),
            down(hidden) if stride == 2 else nn.Identity(),
            GhostConv(hidden, out_channels, activation=False),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride == 2:
            self.shortcut = nn.Sequential(
                down(in_channels), Conv(in_channels, out_channels, activation=False)
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) + self.shortcut(x)


class C3Ghost(CrossStage):
    """C3 with Ghost bottlenecks. As in YOLOv5, `shortcut` and `groups` have no effect."""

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
        super().__init__(
            in_channels,
            out_channels,
            hidden,
            (GhostBottleneck(hidden, hidden) for _ in range(repeats)),
        )
