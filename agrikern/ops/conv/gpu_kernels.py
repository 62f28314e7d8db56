# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""Dense convs as implicit GEMMs: pixels p by output channels c, summed over input channels k.

A filter is [out, tap, in]. ALIGN_C divides the sizes and strides along c, and ALIGN_K those along
k. WIDE makes the offsets into maps 64 bits, which costs registers.
"""

import triton
import triton.language as tl

from agrikern.ops.triton_common import (
    block_range,
    coarse_pixel,
    dot,
    finish_tile,
    gate_tile,
    image_block,
    load_norm,
    load_tile,
    multiple_of,
    store_tile,
)

# One compiled kernel serves all of these.
SIZES = ["pixels", "span", "height", "width", "out_height", "out_width"]
SIZES += [f"{name}_{axis}" for name in ("step", "pad", "gap") for axis in "yx"]


# fmt: off
@triton.jit
def widen(index, WIDE: tl.constexpr):
    if WIDE:
        index = tl.cast(index, tl.int64)
    return index


@triton.jit
def window_corner(p, height, width, out_height, out_width, step_y, step_x, pad_y, pad_x):
    """The input row, column and pixel that output pixel p reads with its first tap."""
    top = p // out_width % out_height * step_y - pad_y
    left = p % out_width * step_x - pad_x
    return top, left, (p // out_width // out_height * height + top) * width + left


@triton.jit(do_not_specialize=SIZES)
def conv_kernel(sources, filter_, residual, out, moments, gate, mean, var, weight, bias, eps, slope,
                strides, depths, filter_stride, filter_rows, residual_stride, channels,
                pixels, height, width, out_height, out_width, step_y, step_x, pad_y, pad_x, gap_y, gap_x,
                ACT: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, POINTWISE: tl.constexpr,
                UPSAMPLED: tl.constexpr, TRANSPOSED: tl.constexpr, GROUP: tl.constexpr, EVEN: tl.constexpr,
                ALIGN_C: tl.constexpr, ALIGN_K: tl.constexpr, WIDE: tl.constexpr, TF32: tl.constexpr,
                BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr):
    # Bit i of UPSAMPLED belongs to source i. With EVEN, BLOCK_K divides every depth.
    # TRANSPOSED reads a 1×1 filter as [k, c], which gives the input gradient.
    # A padded map has more channels than the filter has rows, and the missing rows read as zero.
    # Programs that share a block of pixels are neighbours, so they find it in L2.
    channels = multiple_of(channels, ALIGN_C)
    across = tl.cdiv(channels, BLOCK_C)
    block = widen(tl.program_id(0) // across, WIDE)
    p = block * BLOCK_P + tl.arange(0, BLOCK_P)
    c = tl.program_id(0) % across * BLOCK_C + tl.arange(0, BLOCK_C)
    k = tl.arange(0, BLOCK_K)
    q = tl.minimum(p, pixels - 1)  # rows past the end repeat the last, so they need no mask
    if TRANSPOSED:
        depth_step = multiple_of(filter_stride, ALIGN_C)
        columns = filter_ + k[:, None] * depth_step + c[None, :]
        in_filter = (c < channels)[None, :]
    else:
        depth_step = 1
        columns = filter_ + c[None, :] * multiple_of(filter_stride, ALIGN_K) + k[:, None]
        in_filter = (c < filter_rows)[None, :]

    z = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    if POINTWISE:
        for i in tl.static_range(len(sources)):
            depth = multiple_of(depths[i], ALIGN_K)
            read = coarse_pixel(q, out_width) if UPSAMPLED >> i & 1 else q
            rows = sources[i] + read[:, None] * multiple_of(strides[i], ALIGN_K) + k[None, :]
            for first in range(0, depth, BLOCK_K):
                live = (first + k < depth) | EVEN
                x = tl.load(rows + first, live[None, :], other=0.0)
                if TRANSPOSED:
                    live = first + k < filter_rows
                w = tl.load(columns + first * depth_step, live[:, None] & in_filter, other=0.0)
                z = dot(x, w, z, TF32)
            columns += depth
    else:
        depth = multiple_of(depths[0], ALIGN_K)
        stride = multiple_of(strides[0], ALIGN_K)
        top, left, corner = window_corner(q, height, width, out_height, out_width, step_y, step_x, pad_y, pad_x)
        rows = sources[0] + corner[:, None] * stride + k[None, :]
        for step in range(KH * KW * tl.cdiv(depth, BLOCK_K)):  # taps vary fastest: the divisor is a constant
            tap = step % (KH * KW)
            first = step // (KH * KW) * BLOCK_K
            down = tap // KW * gap_y
            right = tap % KW * gap_x
            live = (first + k < depth) | EVEN
            inside = (top + down >= 0) & (top + down < height) & (left + right >= 0) & (left + right < width)
            x = tl.load(rows + ((widen(down, WIDE) * width + right) * stride + first), inside[:, None] & live[None, :], other=0.0)
            w = tl.load(columns + (tap * depth + first), live[:, None] & in_filter, other=0.0)
            z = dot(x, w, z, TF32)

    # A row of a stem holds GROUP neighbouring pixels, which share the per-channel vectors.
    own = filter_rows // GROUP
    v = c % own if GROUP > 1 else c
    mask = (p < pixels)[:, None] & (c < channels)[None, :]
    norm = load_norm(mean, var, weight, bias, eps, v, own)
    if not TRANSPOSED:
        z = finish_tile(z, norm, slope, ACT, residual, multiple_of(residual_stride, ALIGN_C), p, c, mask)
    stored = gate_tile(z, gate, v, own).to(out.dtype.element_ty)
    store_tile(out, channels, p, c, mask, stored)
    if moments is not None:  # of what was stored, as `Parts` lays them out
        blocks = tl.cdiv(pixels, BLOCK_P)
        z = tl.where((p < pixels)[:, None], stored.to(tl.float32), 0.0)
        center = tl.sum(z, 0) / tl.minimum(pixels - block * BLOCK_P, BLOCK_P)
        z = tl.where((p < pixels)[:, None], z - center[None, :], 0.0)
        at = moments + widen(v * GROUP + c // own if GROUP > 1 else c, WIDE) * blocks + block
        tl.store(at, center, c < channels)
        tl.store(at + channels * widen(blocks, WIDE), tl.sum(z * z, 0), c < channels)


@triton.jit(do_not_specialize=SIZES)
def weight_gradient_kernel(grad, x, partial, grad_stride, x_stride, partial_stride, column, channels, depth,
                           pixels, span, height, width, out_height, out_width, step_y, step_x, pad_y, pad_x, gap_y, gap_x,
                           KH: tl.constexpr, KW: tl.constexpr, POINTWISE: tl.constexpr,
                           ALIGN_C: tl.constexpr, ALIGN_K: tl.constexpr, WIDE: tl.constexpr, TF32: tl.constexpr,
                           BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr):
    # partial[span, c, column + (tap, k)] = Σ grad[p, c] · x[p + tap, k] over the span's pixels
    channels = multiple_of(channels, ALIGN_C)
    depth = multiple_of(depth, ALIGN_K)
    tap = tl.program_id(0) % (KH * KW)
    tile = tl.program_id(0) // (KH * KW)
    c = tile // tl.cdiv(depth, BLOCK_K) * BLOCK_C + tl.arange(0, BLOCK_C)
    k = tile % tl.cdiv(depth, BLOCK_K) * BLOCK_K + tl.arange(0, BLOCK_K)
    part = widen(tl.program_id(1), WIDE)
    total = tl.zeros((BLOCK_C, BLOCK_K), tl.float32)
    for first in range(part * span, tl.minimum((part + 1) * span, pixels), BLOCK_P):
        p = first + widen(tl.arange(0, BLOCK_P), WIDE)
        read = p
        inside = p < pixels
        # Loaded as [c, p]: behind tl.trans, cards before Hopper would not prefetch it.
        g = tl.load(grad + p[None, :] * multiple_of(grad_stride, ALIGN_C) + c[:, None], inside[None, :] & (c < channels)[:, None], other=0.0)
        if not POINTWISE:
            row, across, read = window_corner(p, height, width, out_height, out_width, step_y, step_x,
                                              pad_y - tap // KW * gap_y, pad_x - tap % KW * gap_x)
            inside &= (row >= 0) & (row < height) & (across >= 0) & (across < width)
        a = tl.load(x + read[:, None] * multiple_of(x_stride, ALIGN_K) + k[None, :], inside[:, None] & (k < depth)[None, :], other=0.0)
        total = dot(g, a, total, TF32)
    at = (part * channels + c)[:, None] * multiple_of(partial_stride, ALIGN_K) + (multiple_of(column, ALIGN_K) + tap * depth + k)[None, :]
    tl.store(partial + at, total, (c < channels)[:, None] & (k < depth)[None, :])


@triton.jit(do_not_specialize=["rows"])
def sum_rows_kernel(partial, out, rows, stride, size, ALIGN: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_E: tl.constexpr):
    size = multiple_of(size, ALIGN)
    e = block_range(0, BLOCK_E)
    total = tl.zeros((BLOCK_R, BLOCK_E), tl.float32)
    for first in range(0, rows, BLOCK_R):
        r = first + tl.arange(0, BLOCK_R).to(tl.int64)
        total += load_tile(partial, multiple_of(stride, ALIGN), r, e, (r < rows)[:, None] & (e < size)[None, :])
    tl.store(out + e, tl.sum(total, 0).to(out.dtype.element_ty), e < size)


@triton.jit(do_not_specialize=["pixels", "width"])
def sum_squares_kernel(grad, out, grad_stride, channels, pixels, width,
                       ALIGN: tl.constexpr, WIDE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # The gradient of upsampling: the sum over each 2×2 square. `pixels` and `width` are coarse.
    channels = multiple_of(channels, ALIGN)
    p = widen(tl.program_id(0), WIDE) * BLOCK_P + tl.arange(0, BLOCK_P)
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    mask = (p < pixels)[:, None] & (c < channels)[None, :]
    corner = 4 * p - 2 * (p % width)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for i in tl.static_range(4):
        total += load_tile(grad, multiple_of(grad_stride, ALIGN), corner + i // 2 * 2 * width + i % 2, c, mask)
    store_tile(out, channels, p, c, mask, total)


@triton.jit
def pad_channels_kernel(x, out, image_stride, channel_stride, pixel_stride, area, channels, padded,
                        ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # An NCHW or channels-last map, as a channels-last one with channels of zeros after its own.
    padded = multiple_of(padded, ALIGN)
    image, i, inside = image_block(area, BLOCK_P)
    c = block_range(1, BLOCK_C)
    at = x + image * image_stride + i.to(tl.int64)[:, None] * pixel_stride + c[None, :] * channel_stride
    value = tl.load(at, (i < area)[:, None] & (c < channels)[None, :], other=0.0)
    store_tile(out, padded, image * area + i, c, inside[:, None] & (c < padded)[None, :], value)
# fmt: on
