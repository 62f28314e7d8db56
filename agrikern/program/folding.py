"""The algebra that merges norms, branches and implicit layers into a conv's weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops.conv.arguments import Geometry
from agrikern.runtime.maps import widened


class LinearConv(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry


def fold_norm(conv: LinearConv, norm: Any) -> LinearConv:
    """With the running statistics of a BatchNorm2d or a Norm, in fp32 or better."""
    scale = (widened(norm.running_var) + norm.eps).rsqrt()
    scale = scale if norm.weight is None else scale * norm.weight
    shift = scale * (-widened(norm.running_mean) + (0 if conv.bias is None else conv.bias))
    bias = shift if norm.bias is None else shift + norm.bias
    return LinearConv(conv.weight * scale[:, None, None, None], bias, conv.geometry)


def identity_like(conv: LinearConv) -> LinearConv | None:
    """A 1×1 conv with a 1 at [o, o mod group width], if `conv` keeps its input's width."""
    out_channels, group_width = conv.weight.shape[:2]
    groups = conv.geometry.groups
    if group_width * groups != out_channels:
        return None
    eye = torch.eye(group_width).to(conv.weight).repeat(groups, 1)
    return LinearConv(eye[:, :, None, None], None, Geometry(groups=groups))


def merge_branches(branches: Sequence[LinearConv]) -> LinearConv | None:
    """One conv for a sum of centred convs of the same input, as in RepVGG (Ding et al., 2021)."""
    widest = max(branches, key=lambda conv: conv.weight.numel())
    geometry = widest.geometry
    weight = torch.zeros_like(widened(widest.weight))
    bias = weight.new_zeros(len(weight))
    for conv in branches:
        out_channels, group_width, height, width = conv.weight.shape
        top = geometry.padding[0] - conv.geometry.padding[0]
        left = geometry.padding[1] - conv.geometry.padding[1]
        padded_shape = (out_channels, group_width, height + 2 * top, width + 2 * left)
        is_aligned = conv.geometry._replace(padding=geometry.padding) == geometry
        is_centred = min(top, left) >= 0 and padded_shape == weight.shape
        if not (is_aligned and is_centred and geometry.dilation == (1, 1)):
            return None
        weight[:, :, top : top + height, left : left + width] += conv.weight
        bias += 0 if conv.bias is None else conv.bias
    return LinearConv(weight, bias, geometry)


def fold_implicit(
    weight: Tensor, bias: Tensor | None, add: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """scale ⊙ (W(x + add) + b) = (scale ⊙ W)x + scale ⊙ (b + W·add), for a 1×1 conv."""
    shift = (weight * add).sum((1, 2, 3))
    shift = shift if bias is None else shift + bias
    return weight * scale.view(-1, 1, 1, 1), scale.flatten() * shift
