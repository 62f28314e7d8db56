from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.conv.arguments import Geometry, Source


def join(sources: Sequence[Source]) -> Tensor:
    """The one tensor that the sources stand for."""
    parts = []
    for x, upsample, scale in sources:
        x = x if scale is None else x * scale
        parts.append(F.interpolate(x, scale_factor=2.0) if upsample else x)
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def conv(
    sources: Sequence[Source], weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> Tensor:
    return F.conv2d(join(sources), weight, bias, *geometry)
