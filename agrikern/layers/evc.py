"""The explicit visual centre of CFPNet, with its authors' state-dict keys."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.layers.conv import Conv
from agrikern.layers.ghost import DWConv
from agrikern.ops.encoding.reference import soft_encoding

CODES = 64


class Encoding(Layer):
    """[B, codes, C]: each codeword's sum of residuals, over the pixels softly assigned to it."""

    def __init__(self, channels: int, codes: int = CODES) -> None:
        super().__init__()
        bound = (codes * channels) ** -0.5
        self.codewords = nn.Parameter(torch.empty(codes, channels).uniform_(-bound, bound))
        self.scale = nn.Parameter(torch.empty(codes).uniform_(-1, 0))

    def forward(self, x: Tensor) -> Tensor:
        return soft_encoding(x, self.codewords, self.scale)


class VisualCenter(Layer):
    """A bottleneck, gated per channel by the encoding of its own output."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        inner = channels // 4
        shapes = {
            ("conv1", "bn1"): (channels, inner, 1),
            ("conv2", "bn2"): (inner, inner, 3),
            ("conv3", "bn3"): (inner, channels, 1),
            ("residual_conv", "residual_bn"): (channels, channels, 1),
        }
        self.conv_1: Any = nn.ModuleDict()
        for (conv, norm), (inputs, outputs, size) in shapes.items():
            self.conv_1[conv] = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
            self.conv_1[norm] = nn.BatchNorm2d(outputs, eps=1e-6)
        self.LVC: Any = nn.Sequential(
            nn.Conv2d(channels, channels, 1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            Encoding(channels),
            nn.BatchNorm1d(CODES),
        )
        self.fc: Any = nn.Sequential(nn.Linear(channels, channels))

    def _units(self) -> list[Any]:
        members = list(self.conv_1.values())
        return list(zip(members[::2], members[1::2], strict=True))

    def forward(self, x: Tensor) -> Tensor:
        *main, (shortcut, shortcut_norm) = self._units()
        y = x
        for index, (conv, norm) in enumerate(main):
            y = norm(conv(F.relu(y) if index else y))
        u = F.relu(y + shortcut_norm(shortcut(x)))
        gate = self.fc(F.relu(self.LVC(u)).mean(1)).sigmoid()
        return u * (1 + gate)[:, :, None, None]


class LightMLP(Layer):
    """Two residual branches behind norms over each image. `linear` is there so checkpoints load."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.dw: Any = nn.ModuleDict(
            {"dconv": DWConv(channels, channels), "pconv": Conv(channels, channels)}
        )
        self.linear = nn.Linear(channels, channels).requires_grad_(False)
        self.norm1 = nn.GroupNorm(1, channels)
        self.norm2 = nn.GroupNorm(1, channels)
        widen: Any = nn.Conv2d(channels, 4 * channels, 1)
        narrow: Any = nn.Conv2d(4 * channels, channels, 1)
        for conv in (widen, narrow):
            nn.init.trunc_normal_(conv.weight, std=0.02)
            nn.init.zeros_(conv.bias)
        self.mlp: Any = nn.ModuleDict({"fc1": widen, "fc2": narrow})
        self.layer_scale_1, self.layer_scale_2 = (
            nn.Parameter(torch.full((channels,), 1e-5)) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.layer_scale_1[:, None, None] * self.dw["pconv"](
            self.dw["dconv"](self.norm1(x))
        )
        return x + self.layer_scale_2[:, None, None] * self.mlp["fc2"](
            F.gelu(self.mlp["fc1"](self.norm2(x)))
        )


class EVCBlock(Layer):
    """A 7×7 stem, then the visual centre beside the light MLP, and a 1×1 conv of both.

    After an upsample in a detector, the stem runs on the coarse map.
    """

    def __init__(self, channels: int, out_channels: int | None = None) -> None:
        super().__init__()
        if out_channels not in (None, channels) or channels < 4:
            raise ValueError(
                f"EVCBlock keeps its channels and needs 4, got {channels} and {out_channels}"
            )
        self.conv1 = nn.Conv2d(channels, channels, 7, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.act1 = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, 1, 1)
        self.lvc = VisualCenter(channels)
        self.l_MLP = LightMLP(channels)
        self.cnv1 = nn.Conv2d(2 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.act1(self.bn1(self.conv1(x))))
        return self.cnv1(torch.cat((self.lvc(x), self.l_MLP(x)), 1))
