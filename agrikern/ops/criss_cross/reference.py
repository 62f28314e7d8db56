from collections.abc import Sequence

import torch
from torch import Tensor

from agrikern.runtime.backend import without_autocast


def split(maps: Sequence[Tensor], depth: int) -> Sequence[Tensor]:
    """q, k and v, from those three or from one map that has them side by side."""
    if len(maps) == 3:
        return maps
    return maps[0].split_with_sizes((depth, depth, maps[0].shape[1] - 2 * depth), 1)


def criss_cross_attention(
    q: Tensor, k: Tensor, v: Tensor, gamma: Tensor | None, residual: Tensor | None
) -> Tensor:
    height = q.shape[2]
    wide = torch.promote_types(q.dtype, torch.float32)
    # Unscaled logits overflow half precision.
    with without_autocast(q):
        q = q.to(wide)
        k = k.to(wide)
        column = torch.einsum("bdyx,bdix->byxi", q, k)
        row = torch.einsum("bdyx,bdyj->byxj", q, k)
    positions = torch.arange(height, device=q.device)
    itself = (positions[:, None] == positions)[:, None]  # it counts once, in its row
    weights = torch.cat((column.masked_fill(itself, -torch.inf), row), 3).softmax(3).to(v.dtype)
    out = torch.einsum("byxi,bcix->bcyx", weights[..., :height], v)
    out = out + torch.einsum("byxj,bcyj->bcyx", weights[..., height:], v)
    out = out if gamma is None else gamma * out
    return out if residual is None else residual + out
