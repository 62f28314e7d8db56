"""HorNet's recursive gated convolution, and the blocks built of it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.layers.csp import CrossStage
from agrikern.layers.stock import is_centred
from agrikern.ops import gated_depthwise
from agrikern.ops.depthwise.reference import may_overflow
from agrikern.runtime.backend import autocast_dtype, without_autocast


class GnConv(Layer):
    """A depthwise 7×7 conv whose parts gate each other in `order` steps, each twice as wide."""

    def __init__(self, channels: int, order: int = 5, scale: float = 1.0) -> None:
        super().__init__()
        if not 1 <= order <= 16:
            raise ValueError(f"order must be 1 to 16, got {order}")
        if channels % 2 ** (order - 1):
            raise ValueError(
                f"gnconv of order {order} needs channels divisible by {2 ** (order - 1)}, "
                f"got {channels}"
            )
        self.widths = [channels >> i for i in reversed(range(order))]
        self.scale = scale
        gates = sum(self.widths)
        self.proj_in = nn.Conv2d(channels, 2 * channels, 1)
        self.dwconv = nn.Conv2d(gates, gates, 7, padding=3, groups=gates)
        self.proj_out = nn.Conv2d(channels, channels, 1)
        self.pws = nn.ModuleList(nn.Conv2d(width, 2 * width, 1) for width in self.widths[:-1])

    def forward(self, x: Tensor) -> Tensor:
        y, rest = self.proj_in(x).split((self.widths[0], sum(self.widths)), 1)
        gates = self.dwconv(rest)
        gates = gates if self.scale == 1 else gates * self.scale
        pairs: Any = zip(gates.split(self.widths, 1), [*self.pws, self.proj_out], strict=True)
        if may_overflow(gates):
            with without_autocast(x):
                for gate, link in pairs:
                    y = F.conv2d(y.float() * gate, link.weight.float(), link.bias.float())
            return y.to(gates.dtype)
        for gate, link in pairs:
            y = link(y * gate)
        return y

    def _with_ops(self, x: Tensor) -> Tensor | None:
        conv = self.dwconv
        may_be_half = may_overflow(x) or autocast_dtype(x) is torch.float16
        if may_be_half or not is_centred(conv, groups=sum(self.widths)) or conv.bias is None:
            return None
        y, *maps = self.proj_in(x).split((self.widths[0], *self.widths), 1)
        weights = (conv.weight * self.scale).split(self.widths)
        biases = (conv.bias * self.scale).split(self.widths)
        for i, link in enumerate([*self.pws, self.proj_out]):
            y = link(gated_depthwise(maps[i], weights[i], biases[i], gate=y))
        return y


class HorBlock(Layer):
    """A gnconv and an MLP, each a residual branch behind a LayerNorm over the channels.

    In training, each branch is dropped for a share `drop_path` of the images.
    """

    def __init__(
        self, channels: int, drop_path: float = 0.0, layer_scale: float = 1e-6, order: int = 5
    ) -> None:
        super().__init__()
        if not 0 <= drop_path < 1:
            raise ValueError(f"drop_path must be at least 0 and below 1, got {drop_path}")
        self.norm1 = nn.LayerNorm(channels, eps=1e-6)
        self.gnconv = GnConv(channels, order)
        self.norm2 = nn.LayerNorm(channels, eps=1e-6)
        self.pwconv1 = nn.Linear(channels, 4 * channels)
        self.pwconv2 = nn.Linear(4 * channels, channels)
        self.gamma1, self.gamma2 = (
            nn.Parameter(torch.full((channels,), layer_scale)) if layer_scale > 0 else None
            for _ in range(2)
        )
        self.drop_path = drop_path

    def _add(self, x: Tensor, branch: Tensor, gamma: Tensor | None) -> Tensor:
        branch = branch if gamma is None else branch * gamma[:, None, None]
        if self.drop_path and self.training:
            branch = branch * F.dropout(torch.ones_like(branch[:, :1, :1, :1]), self.drop_path)
        return x + branch

    def forward(self, x: Tensor) -> Tensor:
        x = self._add(
            x, self.gnconv(self.norm1(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)), self.gamma1
        )
        hidden = F.gelu(self.pwconv1(self.norm2(x.permute(0, 2, 3, 1))))
        return self._add(x, self.pwconv2(hidden).permute(0, 3, 1, 2), self.gamma2)


class C3HB(CrossStage):
    """C3 with HorBlocks. As in the forks, `shortcut` and `groups` have no effect."""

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
            in_channels, out_channels, hidden, (HorBlock(hidden) for _ in range(repeats))
        )
