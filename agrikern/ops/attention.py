"""BoTNet's self-attention over a map, on fused dot-product attention.

Position terms ride along as extra query and key features. That keeps the fused attention kernels,
which a bias with a gradient would rule out, and no pixels × pixels tensor is stored.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.dot_product import dot_product_attention


class Relative(NamedTuple):
    """Logit (i, j) gains qᵢ · (rows[yⱼ − yᵢ] + columns[xⱼ − xᵢ]). Offset 0 is each table's middle.

    An offset past the end of a table takes its last entry, so any map size works.
    """

    rows: Tensor  # [2H − 1, depth]
    columns: Tensor  # [2W − 1, depth]


class Absolute(NamedTuple):
    """Logit (i, j) gains (rows[yᵢ] + columns[xᵢ]) · qⱼ, on a map of the tables' own size."""

    rows: Tensor  # [1, heads, depth, H, 1]
    columns: Tensor  # [1, heads, depth, 1, W]


def self_attention(
    q: Tensor, k: Tensor, v: Tensor, heads: int, scale: float, position: Relative | Absolute | None
) -> Tensor:
    """Of maps [B, heads · depth, H, W]. The result is channels-last."""
    batch, channels, height, width = v.shape
    depth = channels // heads
    # [B, heads, H, W, depth], so that each concatenation writes the order that attention reads.
    q, k, v = (x.unflatten(1, (heads, depth)).permute(0, 1, 3, 4, 2) for x in (q, k, v))
    queries = [q]
    keys = [k]
    if isinstance(position, Relative):
        for axis, table in enumerate(position):
            index = torch.arange(q.shape[2 + axis], device=q.device)
            offsets = index - index[:, None]
            reach = table.shape[0] // 2
            near = F.embedding(offsets.clamp(-reach, reach) + reach, table).to(q.dtype)
            queries.append(torch.einsum(f"bhyxd,{'yx'[axis]}jd->bhyxj", q, near))
            one_hot = (offsets == 0).to(q.dtype)
            keys.append((one_hot if axis else one_hot[:, None]).expand_as(queries[-1]))
    elif position is not None:
        queries.append(
            (position.rows + position.columns).permute(0, 1, 3, 4, 2).to(q.dtype).expand_as(q)
        )
        keys.append(q)
    if position is not None:  # the fused kernels want a depth that is a multiple of 8
        used = sum([part.shape[4] for part in queries])
        padding = [q.new_zeros((batch, heads, height, width, (used + 7) // 8 * 8 - used))]
        q = torch.cat(queries + padding, 4)
        k = torch.cat(keys + padding, 4)
    q, k, v = (x.flatten(2, 3).contiguous() for x in (q, k, v))
    out = dot_product_attention(q, k, v, scale)
    return (
        out.transpose(1, 2).reshape(batch, height, width, channels).contiguous().permute(0, 3, 1, 2)
    )
