"""A wide conv of an upsampled map, run on the coarse map.

Each of the four output phases sees every coarse pixel through two neighbouring taps, so a 7×7 conv
is four 4×4 convs with summed taps: 16 multiplies for 49.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.conv.arguments import Geometry


def applies(weight: Tensor, geometry: Geometry) -> bool:
    """Below 7×7, Winograd on the fine map needs no more multiplies."""
    size = weight.shape[2]
    centred = Geometry(padding=(size // 2, size // 2))
    return size == weight.shape[3] >= 7 and size % 4 == 3 and geometry == centred


def phase_weight(weight: Tensor) -> Tensor:
    """The four phases' filters, stacked along the output channels."""
    out_channels, in_channels, size, _ = weight.shape
    # Phase 0 pairs the taps as (·,0), (1,2), ...; phase 1 as (0,1), ..., (last,·).
    eye = torch.eye(size, dtype=weight.dtype, device=weight.device)
    pairs = torch.stack([F.pad(eye, pad).view(size, -1, 2).sum(2) for pad in ((1, 0), (0, 1))])
    sums = torch.einsum("ayi,bxj->abyxij", pairs, pairs).reshape(4, size * size, -1)
    taps = weight.reshape(1, -1, size * size) @ sums
    return taps.view(4 * out_channels, in_channels, *pairs.shape[2:] * 2)


def phase_geometry(weight: Tensor) -> Geometry:
    """It gives one more row and column than the coarse map has: phase 1 starts one later."""
    return Geometry(padding=((weight.shape[2] + 1) // 4,) * 2)


def interleave(phases: Tensor) -> Tensor:
    """From [B, 4C, H + 1, W + 1] to a channels-last [B, C, 2H, 2W]."""
    batch, channels, height, width = phases.shape
    squares = phases.permute(0, 2, 3, 1).unflatten(3, (2, 2, channels // 4))  # [B, y, x, a, b, C]
    # Output row 2y − a comes from row y of phase a.
    fine = squares.flip(3, 4).transpose(2, 3).reshape(batch, 2 * height, 2 * width, channels // 4)
    return fine[:, 1:-1, 1:-1].contiguous().permute(0, 3, 1, 2)
