"""What CBAM's forward pass leaves for its backward pass. All of it is small, and in fp32."""

from typing import NamedTuple

from torch import Tensor


class Saved(NamedTuple):
    pooled: Tensor  # [B, 2, C]: each channel's mean and maximum
    gate: Tensor  # [B, C]
    planes: Tensor | None = None  # the spatial conv's input, in the kernels' own layout
    logits: Tensor | None = None  # [B, 1, H, W]


class Routed(NamedTuple):
    """The spatial half's gradients."""

    grad_planes: Tensor | None = None  # [B, 2, H, W]
    ties: Tensor | None = None  # [B, 1, H, W]: the first channel at the maximum, or their number
