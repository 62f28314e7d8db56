from collections.abc import Sequence

import torch
from torch import Tensor

from agrikern.ops.anchor_free.arguments import Keypoints


def side_by_side(*maps: Tensor) -> Tensor:
    """Maps of [B, C, H, W] as one contiguous [B, C, Σ H·W]."""
    return torch.cat([x.flatten(2) for x in maps], 2)


def _cells(maps: Sequence[Tensor], strides: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's column and row as [2, cells], and its stride as [cells]."""
    places = []
    scales = []
    for level, x in enumerate(maps):
        rows, columns = (torch.arange(x.shape[dim], device=x.device) for dim in (2, 3))
        places.append(torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1))
        scales.append(strides[level].expand(places[-1].shape[1]))
    return torch.cat(places, 1).to(maps[0].dtype), torch.cat(scales).to(maps[0].dtype)


def _boxes(sides: Tensor, centres: Tensor, form: str, angle: Tensor | None) -> Tensor:
    near = sides[:, :2]
    far = sides[:, 2:]
    if form == "corners":
        return torch.cat((centres - near, centres + far), 1)
    shift = (far - near) / 2
    if angle is not None:
        across = shift[:, :1]
        down = shift[:, 1:]
        cos = angle.cos()
        sin = angle.sin()
        shift = torch.cat((across * cos - down * sin, across * sin + down * cos), 1)
    return torch.cat((centres + shift, near + far), 1)


def decode_anchor_free(
    groups: Sequence[Sequence[Tensor]],
    strides: Tensor,
    bins: Tensor | None,
    form: str,
    keypoints: Keypoints | None,
) -> tuple[Tensor, ...]:
    """`groups` are the levels' box maps, their class maps, and perhaps their extras."""
    logits = [side_by_side(*maps) for maps in groups]
    sides, classes, *extras = logits
    places, scales = _cells(groups[0], strides)
    if bins is not None:
        weights = sides.unflatten(1, (4, -1)).softmax(2)
        sides = (weights * bins.reshape(-1, 1).to(weights.dtype)).sum(2)
    boxes = _boxes(sides, places + 0.5, form, extras[0] if form == "rotated" else None) * scales
    if keypoints:
        points = extras[0].unflatten(1, (-1, keypoints.fields))
        pixels = (keypoints.gain * points[:, :, :2] + (places + keypoints.offset)) * scales
        extras = [torch.cat((pixels, points[:, :, 2:].sigmoid()), 2).flatten(1, 2)]
    return torch.cat((boxes, classes.sigmoid(), *extras), 1).to(classes.dtype), *logits
