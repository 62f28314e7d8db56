"""BoTNet's self-attention, and the blocks built of it."""

import torch
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.layers.conv import Conv
from agrikern.layers.csp import CrossStage
from agrikern.ops.attention import Relative, self_attention
from agrikern.ops.layout import like_layout

POSITIONS = ("none", "relative")


class MHSA(Layer):
    """Multi-head self-attention over all the pixels of a map, of any size.

    `position="none"` is the YOLO forks' form, with unscaled logits. "relative" is the paper's: the
    logits are scaled, and gain a term for each offset in rows and in columns. Its tables suit a map
    of `height` × `width`, and a longer offset takes the last entry.
    """

    def __init__(
        self,
        channels: int,
        width: int = 14,
        height: int = 14,
        heads: int = 4,
        position: str = "none",
    ) -> None:
        super().__init__()
        if heads < 1 or channels % heads:
            raise ValueError(
                f"MHSA with {heads} heads needs channels divisible by {heads}, got {channels}"
            )
        if position not in POSITIONS:
            raise ValueError(f"position must be one of {', '.join(POSITIONS)}, got {position!r}")
        if not all(1 <= side <= 4096 for side in (width, height)):
            raise ValueError(
                f"MHSA needs a width and height of 1 to 4096, got {width} and {height}"
            )
        self.query, self.key, self.value = (nn.Conv2d(channels, channels, 1) for _ in range(3))
        self.heads = heads
        self.position = position
        self.scale = 1.0
        if position == "relative":
            depth = channels // heads
            self.scale = depth**-0.5
            self.rel_height, self.rel_width = (
                nn.Parameter(torch.randn(2 * side - 1, depth) * self.scale)
                for side in (height, width)
            )

    def _tables(self) -> Relative | None:
        return Relative(self.rel_height, self.rel_width) if self.position == "relative" else None

    def forward(self, x: Tensor) -> Tensor:
        q = self.query(x)
        k = self.key(x)
        v = self.value(x)
        return like_layout(self_attention(q, k, v, self.heads, self.scale, self._tables()), v)


class BottleneckTransformer(Layer):
    """MHSA of a 1×1 Conv, plus the input where the widths agree.

    `fc1` has no effect: it is there so that the forks' checkpoints load.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        heads: int = 4,
        resolution: tuple[int, int] = (20, 20),
        position: str = "none",
    ) -> None:
        super().__init__()
        self.cv1 = Conv(in_channels, out_channels)
        self.cv2 = nn.Sequential(MHSA(out_channels, *resolution, heads, position))
        self.fc1 = nn.Linear(out_channels, out_channels).requires_grad_(False)
        self.add = in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.add else y


class BoT3(CrossStage):
    """C3 with BottleneckTransformers. As in the forks, `inner_expansion` can only be 1."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        repeats: int = 1,
        expansion: float = 0.5,
        inner_expansion: float = 1,
        width: int = 20,
        height: int = 20,
        position: str = "none",
    ) -> None:
        if inner_expansion != 1 or not expansion > 0:
            raise ValueError(
                "BoT3 needs a positive expansion and an inner_expansion of 1, "
                f"got {expansion} and {inner_expansion}"
            )
        hidden = int(out_channels * expansion)
        blocks = (
            BottleneckTransformer(hidden, hidden, 4, (width, height), position)
            for _ in range(repeats)
        )
        super().__init__(in_channels, out_channels, hidden, blocks)
