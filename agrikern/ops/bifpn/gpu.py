# mypy: disable-error-code="no-untyped-def"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.bifpn import MAX_SOURCES
from agrikern.ops.bifpn.reference import NORMALIZATIONS
from agrikern.ops.conv.arguments import Source
from agrikern.ops.triton_common import (
    activate,
    activation_gradient,
    block_range,
    coarse_pixel,
    load_tile,
    source_args,
    store_tile,
)
from agrikern.runtime.maps import pixel_stride
from agrikern.runtime.triton_launch import Tile, launch

NONE, _, RELU, SILU, SOFTMAX = map(tl.constexpr, range(len(NORMALIZATIONS)))
SLOTS = tl.constexpr(MAX_SOURCES)


# fmt: off
@triton.jit
def load_shares(weights, eps, COUNT: tl.constexpr, NORMALIZATION: tl.constexpr):
    """The normalised weights, in the first COUNT of SLOTS places."""
    used = tl.arange(0, SLOTS) < COUNT
    w = tl.load(weights + tl.arange(0, SLOTS), used, other=0.0).to(tl.float32)
    if NORMALIZATION == SOFTMAX:
        w = tl.where(used, w, -float("inf"))
        w = tl.exp(w - tl.max(w, 0))
        w /= tl.sum(w, 0)
    elif NORMALIZATION != NONE:
        if NORMALIZATION == RELU:
            w = tl.where(w < 0, 0.0, w)
        w /= tl.sum(w * tl.sigmoid(w) if NORMALIZATION == SILU else w, 0) + eps
    return w


@triton.jit
def share_of(shares, i: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, SLOTS) == i, shares, 0.0), 0)


@triton.jit
def mix(sources, strides, shares, fine, coarse, c, mask, UPSAMPLED: tl.constexpr):
    total = tl.zeros(mask.shape, tl.float32)
    for i in tl.static_range(len(sources)):
        total += share_of(shares, i) * load_tile(sources[i], strides[i], coarse if UPSAMPLED >> i & 1 else fine, c, mask)
    return total


@triton.jit(do_not_specialize=["pixels", "width"])
def forward_kernel(sources, strides, weights, out, pixels, width, channels,
                   NORMALIZATION: tl.constexpr, eps, ACT: tl.constexpr, slope,
                   UPSAMPLED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    p, c = block_range(0, BLOCK_P), block_range(1, BLOCK_C)
    mask = (p < pixels)[:, None] & (c < channels)[None, :]
    coarse = coarse_pixel(p, width)
    total = mix(sources, strides, load_shares(weights, eps, len(sources), NORMALIZATION), p, coarse, c, mask, UPSAMPLED)
    store_tile(out, channels, p, c, mask, activate(total, slope, ACT))


@triton.jit(do_not_specialize=["cells", "width"])
def backward_kernel(grad, grad_stride, sources, strides, weights, grads, partial, cells, width, channels,
                    NORMALIZATION: tl.constexpr, eps, ACT: tl.constexpr, slope,
                    UPSAMPLED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # A cell is a 2×2 square if any source is upsampled, so one program owns each coarse gradient.
    SIDE: tl.constexpr = 2 if UPSAMPLED else 1
    cell, c = block_range(0, BLOCK_P), block_range(1, BLOCK_C)
    mask = (cell < cells)[:, None] & (c < channels)[None, :]
    shares = load_shares(weights, eps, len(sources), NORMALIZATION)
    square, dots = tl.zeros((BLOCK_P, BLOCK_C), tl.float32), tl.zeros((SLOTS,), tl.float32)
    for corner in range(SIDE * SIDE):
        p = (cell // (width // SIDE) * SIDE + corner // 2) * width + cell % (width // SIDE) * SIDE + corner % 2
        total = mix(sources, strides, shares, p, cell, c, mask, UPSAMPLED)
        g = activation_gradient(total, load_tile(grad, grad_stride, p, c, mask), slope, ACT)
        square += g
        for i in tl.static_range(len(sources)):
            x = load_tile(sources[i], strides[i], cell if UPSAMPLED >> i & 1 else p, c, mask)
            dots += tl.where(tl.arange(0, SLOTS) == i, tl.sum(g * x), 0.0)
            if not UPSAMPLED >> i & 1:
                store_tile(grads[i], channels, p, c, mask, g * share_of(shares, i))
    for i in tl.static_range(len(sources)):
        if UPSAMPLED >> i & 1:
            store_tile(grads[i], channels, cell, c, mask, square * share_of(shares, i))
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(partial + program * SLOTS + tl.arange(0, SLOTS), dots)
# fmt: on


def forward(sources: list[Source], weights: Tensor, codes: tuple[Any, ...], out: Tensor) -> None:
    (*maps, upsampled), channels = source_args(sources), out.shape[1]
    pixels, tile = out.numel() // channels, Tile.filling(out.shape)
    arguments = *maps, weights.contiguous(), out, pixels, out.shape[3], channels, *codes, upsampled
    launch(forward_kernel, tile.grid(pixels, channels), out, *arguments, *tile)


def backward(
    grad: Tensor,
    sources: list[Source],
    weights: Tensor,
    codes: tuple[Any, ...],
    grads: list[Tensor],
) -> Tensor:
    (*maps, upsampled), channels = source_args(sources), grad.shape[1]
    cells, tile = grad.numel() // channels // (4 if upsampled else 1), Tile.of(channels, 1024)
    grid = tile.grid(cells, channels)
    partial = grad.new_empty((grid[0] * grid[1], MAX_SOURCES), dtype=torch.float32)
    tensors = grad, pixel_stride(grad), *maps, weights.contiguous(), tuple(grads), partial
    sizes = cells, grad.shape[3], channels
    launch(backward_kernel, grid, grad, *tensors, *sizes, *codes, upsampled, *tile)
    return partial.sum(0)[: len(sources)]
