"""Launches the kernels of forward_kernels.py and backward_kernels.py."""

from typing import Any

import torch
from torch import Tensor

from agrikern.ops.gates import backward_kernels, forward_kernels
from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.ops.gates.saved import Routed, Saved
from agrikern.ops.triton_common import contiguous, map_args
from agrikern.runtime.maps import new_map
from agrikern.runtime.triton_launch import (
    MAX_IMAGE_SPANS,
    Spans,
    Tile,
    ceil_div,
    launch,
    power_of_two,
)

MAX_HIDDEN = 256  # one program holds the hidden vector
MLP_CHANNELS = 32
WINDOW_ELEMENTS = 2048


def refusal(x: Tensor, mlp: ChannelGate) -> str | None:
    too_wide = mlp.second is not None and len(mlp.first) > MAX_HIDDEN
    return f"over {MAX_HIDDEN} hidden units" if too_wide else None


def _floats(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


def _sizes(x: Tensor) -> tuple[int, int]:
    return x.shape[2] * x.shape[3], x.shape[1]


def _windows(x: Tensor, spatial: SpatialGate) -> tuple[tuple[int], tuple[int, ...]]:
    """The grid, and the arguments from the height on, of a kernel over the conv's windows."""
    size = spatial.weight.shape[2]
    taps = power_of_two(size * size)
    pixels = max(WINDOW_ELEMENTS // taps, 1)
    return (len(x) * ceil_div(_sizes(x)[0], pixels),), (*x.shape[2:], size, taps, pixels)


def channel_gate(x: Tensor, mlp: ChannelGate) -> tuple[Tensor, Tensor]:
    spans, (area, channels), hidden = Spans.of(x), _sizes(x), len(mlp.first)
    partial = _floats(x, len(x), spans.count, 2, channels)
    launch(
        forward_kernels.pool_kernel,
        spans.grid,
        x,
        *map_args(x),
        partial,
        area,
        spans.pixels,
        channels,
        **spans.blocks,
    )
    pooled, gate = _floats(x, len(x), 2, channels), _floats(x, len(x), channels)
    tensors = partial, *map(contiguous, mlp.tensors), pooled, gate
    options = (
        float(mlp.slope),
        int(mlp.with_max),
        mlp.hard_sigmoid,
        MAX_IMAGE_SPANS,
        power_of_two(hidden),
        MLP_CHANNELS,
    )
    grid = len(x), ceil_div(channels, MLP_CHANNELS)
    launch(
        forward_kernels.mlp_kernel, grid, x, *tensors, area, spans.count, channels, hidden, *options
    )
    return pooled, gate


def spatial_logits(x: Tensor, gate: Tensor, spatial: SpatialGate) -> tuple[Tensor, Tensor]:
    planes, logits = _floats(x, len(x), 2, *x.shape[2:]), _floats(x, len(x), 1, *x.shape[2:])
    tile = Tile.of(x.shape[1], elements=1024)
    arguments = *map_args(x), gate, planes, *_sizes(x), int(not spatial.max_first), *tile
    launch(forward_kernels.planes_kernel, tile.image_grid(x)[:1], x, *arguments)
    grid, sizes = _windows(x, spatial)
    launch(
        forward_kernels.logits_kernel,
        grid,
        x,
        planes,
        spatial.weight.contiguous(),
        spatial.bias,
        logits,
        *sizes,
    )
    return planes, logits


def apply_gates(x: Tensor, saved: Saved) -> Tensor:
    out, tile = new_map(x), Tile.filling(x.shape)
    launch(
        forward_kernels.apply_kernel,
        tile.image_grid(x),
        x,
        *map_args(x),
        saved.gate,
        saved.logits,
        out,
        *_sizes(x),
        *tile,
    )
    return out


def logit_gradient(
    grad: Tensor, x: Tensor, saved: Saved, spatial: SpatialGate
) -> tuple[Tensor, Tensor]:
    grad_logits, ties = (_floats(x, len(x), 1, *x.shape[2:]) for _ in range(2))
    tile = Tile.of(x.shape[1], elements=1024)
    tensors = *map_args(grad), *map_args(x), *saved[1:], grad_logits, ties
    options = int(not spatial.max_first), spatial.share_ties, *tile
    launch(
        backward_kernels.logit_gradient_kernel,
        tile.image_grid(x)[:1],
        x,
        *tensors,
        *_sizes(x),
        *options,
    )
    return grad_logits, ties


def spatial_conv_gradient(
    x: Tensor, saved: Saved, spatial: SpatialGate, grad_logits: Tensor
) -> tuple[Tensor, Tensor]:
    grid, sizes = _windows(x, spatial)
    grad_planes, partial = (
        _floats(x, len(x), 2, *x.shape[2:]),
        _floats(x, *grid, *spatial.weight.shape[1:]),
    )
    tensors = grad_logits, saved.planes, spatial.weight.contiguous(), grad_planes, partial
    launch(backward_kernels.conv_gradient_kernel, grid, x, *tensors, *sizes)
    return grad_planes, partial


def _tie_rules(spatial: SpatialGate | None, share_ties: bool) -> dict[str, Any]:
    max_first, shared = (spatial.max_first, spatial.share_ties) if spatial else (False, False)
    return {"MAX_PLANE": int(not max_first), "PIXEL_SHARED": shared, "SHARED": share_ties}


def gate_gradient(
    grad: Tensor,
    x: Tensor,
    saved: Saved,
    spatial: SpatialGate | None,
    routed: Routed,
    share_ties: bool,
) -> tuple[Tensor, Tensor]:
    spans, (area, channels) = Spans.of(x), _sizes(x)
    partial, ties = (_floats(x, len(x), spans.count, channels) for _ in range(2))
    arguments = (
        *map_args(grad),
        *map_args(x),
        *saved,
        *routed,
        partial,
        ties,
        area,
        spans.pixels,
        channels,
    )
    launch(
        backward_kernels.gate_gradient_kernel,
        spans.grid,
        x,
        *arguments,
        **_tie_rules(spatial, share_ties),
        **spans.blocks,
    )
    return partial, ties


def input_gradient(
    grad: Tensor,
    x: Tensor,
    saved: Saved,
    spatial: SpatialGate | None,
    routed: Routed,
    share_ties: bool,
    grad_pooled: Tensor,
    ties: Tensor,
) -> Tensor:
    grad_x, tile = new_map(x), Tile.filling(x.shape)
    arguments = (
        *map_args(grad),
        *map_args(x),
        *saved,
        *routed,
        grad_pooled,
        ties,
        grad_x,
        *_sizes(x),
    )
    options = _tie_rules(spatial, share_ties) | {"BLOCK_P": tile.pixels, "BLOCK_C": tile.channels}
    launch(backward_kernels.input_gradient_kernel, tile.image_grid(x), x, *arguments, **options)
    return grad_x
