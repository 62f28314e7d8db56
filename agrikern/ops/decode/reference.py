from collections.abc import Sequence

import torch
from torch import Tensor


def anchor_major(x: Tensor, anchor_count: int) -> Tensor:
    """[B, A·F, H, W] as a contiguous [B, A, H, W, F]."""
    return x.unflatten(1, (anchor_count, -1)).permute(0, 1, 3, 4, 2).contiguous()


def decode_boxes(
    maps: Sequence[Tensor], anchors: Tensor, strides: Tensor
) -> tuple[Tensor, list[Tensor]]:
    logits = [anchor_major(x, anchors.shape[1]) for x in maps]
    rows = []
    for level, z in enumerate(logits):
        ys, xs = (torch.arange(z.shape[dim], device=z.device).to(z.dtype) for dim in (2, 3))
        cells = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)  # [H, W, 2]
        t = z.sigmoid()
        xy = (2 * t[..., :2] + (cells - 0.5)) * strides[level].to(z.dtype)
        wh = (2 * t[..., 2:4]) ** 2 * anchors[level, :, None, None].to(z.dtype)
        rows.append(torch.cat((xy, wh, t[..., 4:]), -1).to(z.dtype).flatten(1, 3))
    return torch.cat(rows, 1), logits
