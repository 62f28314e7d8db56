# mypy: disable-error-code="no-untyped-def"
"""The passes around cuDNN's two convs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.norm import Epilogue
from agrikern.ops.triton_common import (
    block_range,
    contiguous,
    epilogue_args,
    finish_tile,
    image_block,
    image_span,
    load_norm,
    load_tile,
    load_vector,
    map_args,
    store_tile,
)
from agrikern.runtime.maps import new_map
from agrikern.runtime.triton_launch import Spans, Tile, launch

BLENDS_IN_CONV = False


# fmt: off
@triton.jit(do_not_specialize=["area", "span"])
def sums_kernel(x, x_stride, pixel_weights, partial, area, span, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    image, begin, count = image_span(area, span)
    rows, c = tl.arange(0, BLOCK_P), block_range(1, BLOCK_C)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in range(0, count, BLOCK_P):
        p, exists = image * area + begin + offset + rows, offset + rows < count
        value = load_tile(x, x_stride, p, c, exists[:, None] & (c < channels)[None, :])
        if pixel_weights is not None:
            value *= tl.load(pixel_weights + p, exists, other=0.0)[:, None]
        sums += value
    tl.store(partial + tl.program_id(0).to(tl.int64) * channels + c, tl.sum(sums, 0), c < channels)


@triton.jit(do_not_specialize=["area"])
def context_kernel(x, x_stride, offsets, direction, gains, projected, out, out_stride, area, channels,
                   BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
                   mean, var, weight, bias, eps, slope, ACT: tl.constexpr):
    image, cell, exists = image_block(area, BLOCK_P)
    p, products = image * area + cell, tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for start in range(0, channels, BLOCK_C):
        c = start + tl.arange(0, BLOCK_C)
        mask = exists[:, None] & (c < channels)[None, :]
        u = load_tile(x, x_stride, p, c, mask) + load_vector(offsets + image * channels, c, channels, 0.0)
        along = load_vector(direction, c, channels, 0.0)
        products += u * along
        if gains is not None:
            u += tl.load(gains + p, exists, other=0.0)[:, None] * along
        norm = load_norm(mean, var, weight, bias, eps, c, channels)
        store_tile(out, out_stride, p, c, mask, finish_tile(u, norm, slope, ACT, None, 0, p, c, mask))
    if projected is not None:
        tl.store(projected + p, tl.sum(products, 1), exists)


@triton.jit(do_not_specialize=["pixels"])
def blend_kernel(near, near_stride, far, far_stride, switch, out, pixels, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    p, c = block_range(0, BLOCK_P), block_range(1, BLOCK_C)
    mask = (p < pixels)[:, None] & (c < channels)[None, :]
    s = tl.load(switch + p, p < pixels, other=0.0)[:, None]
    store_tile(out, channels, p, c, mask, s * load_tile(near, near_stride, p, c, mask) + (1 - s) * load_tile(far, far_stride, p, c, mask))


@triton.jit(do_not_specialize=["pixels"])
def blend_backward_kernel(grad, grad_stride, near, near_stride, far, far_stride, switch, grad_near, grad_far, grad_switch,
                          pixels, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    p = block_range(0, BLOCK_P)
    s, products = tl.load(switch + p, p < pixels, other=0.0)[:, None], tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for start in range(0, channels, BLOCK_C):
        c = start + tl.arange(0, BLOCK_C)
        mask = (p < pixels)[:, None] & (c < channels)[None, :]
        g = load_tile(grad, grad_stride, p, c, mask)
        products += g * (load_tile(near, near_stride, p, c, mask) - load_tile(far, far_stride, p, c, mask))
        store_tile(grad_near, channels, p, c, mask, g * s)
        store_tile(grad_far, channels, p, c, mask, g * (1 - s))
    tl.store(grad_switch + p, tl.sum(products, 1), p < pixels)
# fmt: on


def channel_sums(x: Tensor, pixel_weights: Tensor | None) -> Tensor:
    spans, (batch, channels, height, width) = Spans.of(x), x.shape
    partial = x.new_empty((batch, spans.count, channels), dtype=torch.float32)
    launch(
        sums_kernel,
        spans.grid,
        x,
        *map_args(x),
        pixel_weights,
        partial,
        height * width,
        spans.pixels,
        channels,
        **spans.blocks,
    )
    return partial


def add_context(
    x: Tensor,
    offsets: Tensor,
    direction: Tensor | None,
    gains: Tensor | None,
    epilogue: Epilogue,
    out: Tensor,
) -> tuple[Tensor, Tensor | None]:
    (batch, channels, height, width), tile = x.shape, Tile.of(x.shape[1], elements=1024)
    projected = (
        offsets.new_empty((batch, 1, height, width))
        if direction is not None and gains is None
        else None
    )
    arguments = (
        *map_args(x),
        offsets,
        contiguous(direction),
        gains,
        projected,
        *map_args(out),
        height * width,
        channels,
    )
    launch(context_kernel, tile.image_grid(x)[:1], x, *arguments, *tile, **epilogue_args(epilogue))
    return out, projected


def blend(near: Tensor, far: Tensor, switch: Tensor) -> Tensor:
    out, sizes, tile = new_map(near), (switch.numel(), near.shape[1]), Tile.filling(near.shape)
    launch(
        blend_kernel,
        tile.grid(*sizes),
        near,
        *map_args(near),
        *map_args(far),
        switch,
        out,
        *sizes,
        *tile,
    )
    return out


def blend_backward(grad: Tensor, near: Tensor, far: Tensor, switch: Tensor) -> tuple[Tensor, ...]:
    grads = new_map(near), new_map(far), torch.empty_like(switch)
    sizes, tile = (switch.numel(), near.shape[1]), Tile.of(near.shape[1], elements=512)
    inputs = *map_args(grad), *map_args(near), *map_args(far), switch
    launch(blend_backward_kernel, tile.grid(*sizes)[:1], near, *inputs, *grads, *sizes, *tile)
    return grads
