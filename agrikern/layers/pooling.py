"""Pooling pyramids, and YOLOv7's single pools."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.layers.conv import Conv


def _same_size_pool(size: int) -> nn.MaxPool2d:
    if size % 2 == 0:
        raise ValueError(f"a pool that keeps the size needs an odd kernel size, got {size}")
    return nn.MaxPool2d(size, stride=1, padding=size // 2)


def _pyramid(x: Tensor, pools: nn.ModuleList) -> Tensor:
    return torch.cat([x, *(pool(x) for pool in pools)], 1)


class SPP(Layer):
    """A 1×1 Conv, its result beside max pools of several sizes, and another 1×1 Conv."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_sizes: Sequence[int] = (5, 9, 13)
    ) -> None:
        super().__init__()
        hidden = in_channels // 2
        self.cv1 = Conv(in_channels, hidden)
        self.cv2 = Conv(hidden * (len(kernel_sizes) + 1), out_channels)
        self.m = nn.ModuleList(map(_same_size_pool, kernel_sizes))

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(_pyramid(self.cv1(x), self.m))


class SPPF(Layer):
    """SPP with one pool applied three times over."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 5) -> None:
        super().__init__()
        hidden = in_channels // 2
        self.cv1 = Conv(in_channels, hidden)
        self.cv2 = Conv(4 * hidden, out_channels)
        self.m = _same_size_pool(kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.cv1(x)]
        for _ in range(3):
            levels.append(self.m(levels[-1]))
        return self.cv2(torch.cat(levels, 1))


class SimSPPF(SPPF):
    """SPPF with ReLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 5) -> None:
        super().__init__(in_channels, out_channels, kernel_size)
        self.cv1.act = nn.ReLU()
        self.cv2.act = nn.ReLU()


class SPPCSPC(Layer):
    """YOLOv7's pyramid inside a cross-stage block.

    As there, `repeats`, `shortcut` and `groups` have no effect.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        repeats: int = 1,
        shortcut: bool = False,
        groups: int = 1,
        expansion: float = 0.5,
        kernel_sizes: Sequence[int] = (5, 9, 13),
    ) -> None:
        super().__init__()
        hidden = int(2 * out_channels * expansion)
        self.cv1 = Conv(in_channels, hidden)
        self.cv2 = Conv(in_channels, hidden)
        self.cv3 = Conv(hidden, hidden, 3)
        self.cv4 = Conv(hidden, hidden)
        self.m = nn.ModuleList(map(_same_size_pool, kernel_sizes))
        self.cv5 = Conv(hidden * (len(kernel_sizes) + 1), hidden)
        self.cv6 = Conv(hidden, hidden, 3)
        self.cv7 = Conv(2 * hidden, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        pooled = _pyramid(self.cv4(self.cv3(self.cv1(x))), self.m)
        return self.cv7(torch.cat((self.cv6(self.cv5(pooled)), self.cv2(x)), 1))


class _Pool(Layer):
    m: nn.MaxPool2d

    def forward(self, x: Tensor) -> Tensor:
        return self.m(x)


class MP(_Pool):
    """A max pool whose stride is its size."""

    def __init__(self, kernel_size: int = 2) -> None:
        super().__init__()
        self.m = nn.MaxPool2d(kernel_size, kernel_size)


class SP(_Pool):
    """A max pool padded by half its size."""

    def __init__(self, kernel_size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.m = nn.MaxPool2d(kernel_size, stride, kernel_size // 2)
