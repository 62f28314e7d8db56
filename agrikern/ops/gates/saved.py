"""What CBAM's forward pass leaves for its backward pass. All of it is small, and in fp32."""

from typing import NamedTuple

from torch import Tensor


class Saved(NamedTuple):
    pooled: Tensor  # [B, 2, C]: each channel's mean and maximum
    gate: Tensor  # [B, C]
    planes: Tensor | None = None  # the spatial conv's input, in the kernels' own layout
    logits: Tensor | None = None  # [B, 1, H, W]
    # [B, 2, hidden], on either side of the MLP's activation. The CPU works them out again.
    before: Tensor | None = None
    active: Tensor | None = None


class LogitGradient(NamedTuple):
    """What the spatial half's first backward pass finds. Both are [B, 1, H, W]."""

    grad: Tensor | None = None
    ties: Tensor | None = None  # the first channel at the maximum, or their number
