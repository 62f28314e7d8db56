"""Reshapes that no other code sees take maps in any layout, and keep them channels-last."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.program.ir import Segment
from agrikern.program.traced import Template, View


def reshape(x: Tensor, *shape: Any, **named: Any) -> Tensor:
    """`Tensor.view` without its demands on the strides."""
    sizes = (*shape, *named.values())
    sizes = sizes[0] if len(sizes) == 1 and not isinstance(sizes[0], int) else sizes
    if isinstance(sizes, torch.dtype):
        return x.contiguous().view(sizes)
    if x.ndim == 5 and x.stride(1) == 1 and x.shape[2] > 1:
        # The end of a channel shuffle, for which PyTorch has a channels-last kernel.
        x = F.channel_shuffle(x.transpose(1, 2).flatten(1, 2), x.shape[2])
    elif _joins_heads(x, sizes):
        batch, channels, height, width = sizes
        return x.permute(0, 3, 1, 2).reshape(batch, height, width, channels).permute(0, 3, 1, 2)
    return x.reshape(sizes)


def _joins_heads(x: Tensor, sizes: Any) -> bool:
    """From attention's [B, heads, features, pixels] to a map, which a copy would make NCHW."""
    if x.ndim != 4 or len(sizes) != 4 or x.stride(2) != 1:
        return False
    return (sizes[0], sizes[1]) == (x.shape[0], x.shape[1] * x.shape[2])


def unchanged(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


_IN_ANY_LAYOUT: dict[Any, Any] = {
    Tensor.view: reshape,
    Tensor.reshape: reshape,
    Tensor.view_as: Tensor.reshape_as,
    Tensor.contiguous: unchanged,
}


def free_layouts(segment: Segment) -> Segment:
    nodes = []
    for node in segment.nodes:
        op = node.op
        if isinstance(op, View) and (function := _IN_ANY_LAYOUT.get(op.template.function)):
            op = replace(op, template=Template(function, op.template.args, op.template.kwargs))
        nodes.append(replace(node, op=op))
    return segment.with_nodes(nodes)
