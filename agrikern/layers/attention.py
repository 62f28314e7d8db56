"""CBAM, SE, ECA, NAM, SimAM, and coordinate and criss-cross attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.layers.conv import Conv
from agrikern.layers.stock import is_centred, is_stock
from agrikern.ops import ChannelGate, SpatialGate, cbam, criss_cross_attention
from agrikern.ops.criss_cross import reference
from agrikern.ops.nam_gate.reference import shares
from agrikern.ops.simam_gate.reference import simam


def _reduced(block: str, channels: int, reduction: int) -> int:
    if not 1 <= reduction <= channels:
        raise ValueError(
            f"{block} with a reduction of {reduction} needs as many channels, got {channels}"
        )
    return channels // reduction


class CBAM(Layer):
    """A gate per channel, then a gate per pixel, with the keys of the usual YOLOv5 fork.

    `accelerate` runs the other layouts of CBAM on the same kernels.
    """

    def __init__(
        self,
        channels: int,
        out_channels: int | None = None,
        reduction: int = 16,
        kernel_size: int = 7,
    ) -> None:
        super().__init__()
        if out_channels not in (None, channels):
            raise ValueError(f"CBAM keeps its {channels} channels, got out_channels={out_channels}")
        if kernel_size % 2 == 0:
            raise ValueError(f"CBAM needs an odd kernel_size, got {kernel_size}")
        hidden = _reduced("CBAM", channels, reduction)
        mlp = {
            "f1": nn.Conv2d(channels, hidden, 1, bias=False),
            "f2": nn.Conv2d(hidden, channels, 1, bias=False),
        }
        conv = nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2, bias=False)
        self.channel_attention: Any = nn.ModuleDict(mlp)
        self.spatial_attention: Any = nn.ModuleDict({"conv": conv})

    def forward(self, x: Tensor) -> Tensor:
        mlp = self.channel_attention
        # Not adaptive max pooling, whose backward pass raises in deterministic mode.
        pools = x.mean((2, 3), keepdim=True), x.flatten(2).max(2)[0][:, :, None, None]
        of_mean, of_max = (mlp["f2"](F.relu(mlp["f1"](pool))) for pool in pools)
        x = x * (of_mean + of_max).sigmoid()
        planes = torch.cat((x.mean(1, keepdim=True), x.max(1, keepdim=True)[0]), 1)
        return x * self.spatial_attention["conv"](planes).sigmoid()

    def _with_ops(self, x: Tensor) -> Tensor | None:
        first = self.channel_attention["f1"]
        second = self.channel_attention["f2"]
        conv = self.spatial_attention["conv"]
        if not (is_centred(first, size=1) and is_centred(second, size=1) and is_centred(conv)):
            return None
        channel = ChannelGate(first.weight, first.bias, second.weight, second.bias)
        return cbam(x, channel, SpatialGate(conv.weight, conv.bias))


class SE(Layer):
    """Squeeze and excitation: a gate per channel, from the channel means."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden = _reduced("SE", channels, reduction)
        mlp = {
            "0": nn.Linear(channels, hidden, bias=False),
            "2": nn.Linear(hidden, channels, bias=False),
        }
        self.fc: Any = nn.ModuleDict(mlp)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc["2"](F.relu(self.fc["0"](x.mean((2, 3))))).sigmoid()[:, :, None, None]

    def _with_ops(self, x: Tensor) -> Tensor | None:
        first = self.fc["0"]
        second = self.fc["2"]
        if not (is_stock(first, nn.Linear) and is_stock(second, nn.Linear)):
            return None
        channel = ChannelGate(first.weight, first.bias, second.weight, second.bias, with_max=False)
        return cbam(x, channel)


class ECA(Layer):
    """Efficient channel attention (Wang et al., 2020): x · σ(conv1d(the channels' means)).

    A `kernel_size` of None is the paper's rule: ⌊(log₂ channels + 1) / 2⌋, raised to an odd number.
    """

    def __init__(self, channels: int, kernel_size: int | None = 3) -> None:
        super().__init__()
        if kernel_size is None:
            kernel_size = int((math.log2(channels) + 1) / 2) | 1
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError(f"ECA needs a positive odd kernel_size, got {kernel_size}")
        self.conv = nn.Conv1d(1, 1, kernel_size, padding=kernel_size // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv(x.mean((2, 3))[:, None]).sigmoid()[:, 0, :, None, None]


class CoordAtt(Layer):
    """Coordinate attention (Hou et al., 2021): x · a_row · a_column, from row and column means.

    Both pass through one conv, BN and Hardswish of max(8, channels // reduction) channels, and then
    through a conv and a sigmoid of their own.
    """

    def __init__(self, channels: int, out_channels: int | None = None, reduction: int = 32) -> None:
        super().__init__()
        if out_channels not in (None, channels):
            raise ValueError(
                f"CoordAtt keeps its {channels} channels, got out_channels={out_channels}"
            )
        if reduction < 1:
            raise ValueError(f"CoordAtt needs a reduction of at least 1, got {reduction}")
        hidden = max(8, channels // reduction)
        self.conv1 = nn.Conv2d(channels, hidden, 1)
        self.bn1 = nn.BatchNorm2d(hidden)
        self.act = nn.Hardswish()
        self.conv_h = nn.Conv2d(hidden, channels, 1)
        self.conv_w = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        means = torch.cat((x.mean(3), x.mean(2)), 2)[..., None]  # [B, C, H + W, 1]
        rows, columns = self.act(self.bn1(self.conv1(means))).split_with_sizes(x.shape[2:], 2)
        return x * self.conv_w(columns).sigmoid().transpose(2, 3) * self.conv_h(rows).sigmoid()


class NAM(Layer):
    """x · σ(w ⊙ BN(x)), where w is each channel's share of the sizes of BN's own scales.

    That channel half is all that NAM's authors released. `spatial` adds a second gate, from one
    mean and variance over all channels and pixels, which suits any map size.
    """

    def __init__(self, channels: int, spatial: bool = False) -> None:
        super().__init__()
        self.bn2 = nn.BatchNorm2d(channels)
        self.spatial_bn = nn.BatchNorm2d(1) if spatial else None

    def forward(self, x: Tensor) -> Tensor:
        u = self.bn2(x)
        x = x * torch.sigmoid(u * shares(self.bn2.weight).to(u.dtype)[:, None, None])
        if self.spatial_bn is None:
            return x
        return x * torch.sigmoid(
            self.spatial_bn(x.flatten(1, 2)[:, None]).view(x.shape)
            * shares(self.spatial_bn.weight).to(u.dtype)
        )


class CNAM(Conv):
    """A Conv and then NAM. It has the Conv's arguments and keys, so a Conv's weights carry over."""

    def __init__(self, in_channels: int, out_channels: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(in_channels, out_channels, *args, **kwargs)
        self.nam = NAM(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.nam(self.act(self.bn(self.conv(x))))


class SimAM(Layer):
    """Gates each value by how far it lies from its plane's mean. It has no parameters."""

    def __init__(self, channels: int | None = None, e_lambda: float = 1e-4) -> None:
        super().__init__()
        self.e_lambda = e_lambda

    def forward(self, x: Tensor) -> Tensor:
        return simam(x, self.e_lambda)


class CrissCrossAttention(Layer):
    """x + γ · attention over each pixel's row and column, `recurrence` times with the same weights.

    Two rounds let every pixel reach every other. γ starts at 0.
    """

    def __init__(self, channels: int, recurrence: int = 1) -> None:
        super().__init__()
        if not 1 <= recurrence <= 100:
            raise ValueError(f"recurrence must be 1 to 100, got {recurrence}")
        depth = _reduced("CrissCrossAttention", channels, 8)
        self.query_conv = nn.Conv2d(channels, depth, 1)
        self.key_conv = nn.Conv2d(channels, depth, 1)
        self.value_conv = nn.Conv2d(channels, channels, 1)
        self.gamma = nn.Parameter(torch.zeros(1))
        self.recurrence = recurrence

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.recurrence):
            q = self.query_conv(x)
            k = self.key_conv(x)
            v = self.value_conv(x)
            x = reference.criss_cross_attention(q, k, v, self.gamma, x)
        return x

    def _with_ops(self, x: Tensor) -> Tensor:
        for _ in range(self.recurrence):
            q = self.query_conv(x)
            k = self.key_conv(x)
            v = self.value_conv(x)
            x = criss_cross_attention(q, k, v, self.gamma, residual=x)
        return x
