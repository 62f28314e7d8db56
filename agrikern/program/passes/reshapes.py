"""Reshapes that no other code sees take maps in any layout, and keep them channels-last."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.layout import as_read
from agrikern.ops.norm import NO_EPILOGUE
from agrikern.ops.norm_act.cpu import bind_forward
from agrikern.program.ir import Segment
from agrikern.program.traced import Template, View
from agrikern.runtime import native
from agrikern.runtime.backend import needs_graph
from agrikern.runtime.maps import new_map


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
        pixels = _without_gaps(x.permute(0, 3, 1, 2))
        return pixels.reshape(batch, height, width, channels).permute(0, 3, 1, 2)
    elif x.ndim == 4 and len(sizes) > 0 and sizes[-1] == x.shape[2] * x.shape[3]:
        x = _without_gaps(x)
    return x.reshape(sizes)


def _joins_heads(x: Tensor, sizes: Any) -> bool:
    """From attention's [B, heads, features, pixels] to a map, which a copy would make NCHW."""
    if x.ndim != 4 or len(sizes) != 4 or x.stride(2) != 1:
        return False
    return (sizes[0], sizes[1]) == (x.shape[0], x.shape[1] * x.shape[2])


def _without_gaps(x: Tensor) -> Tensor:
    """[B, pixels, heads, features] that lie between other features, as v does between q and k.

    Joining the heads copies them. PyTorch's copy would end a native sequence, and ours does not.
    """
    _, _, heads, features = x.shape
    if heads == 1 or x.stride(2) == features or needs_graph(x) or not native.serves(x):
        return x
    rows = x.permute(0, 3, 1, 2)
    spec, convert = as_read(rows, x.dtype)
    if convert:
        return x
    copy = bind_forward(spec, None, spec.dense())
    return copy(rows, NO_EPILOGUE, None, new_map(rows)).permute(0, 2, 3, 1)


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
