# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""CBAM's forward passes over the map, in Triton. `planes` is [B, 2, H, W], without borders."""

import triton
import triton.language as tl

from agrikern.ops.triton_common import (
    block_range,
    image_block,
    image_span,
    load_tile,
    load_vector,
    multiple_of,
    store_tile,
)
from agrikern.ops.triton_vectors import LOADS, load_tiles


# fmt: off
@triton.jit(do_not_specialize=["area", "span"])
def pool_kernel(x, partial, x_stride, area, span, channels, ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # partial[image, span] = (sum, maximum)
    x_stride = multiple_of(x_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    image, begin, count = image_span(area, span)
    c = block_range(1, BLOCK_C)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    best = tl.full((BLOCK_P, BLOCK_C), -float("inf"), tl.float32)
    for offset in range(0, count, LOADS * BLOCK_P):
        values, mask = load_tiles(x, x_stride, image * area + begin + offset, count - offset, c, channels, BLOCK_P)
        sums += tl.sum(values, 0)
        best = tl.maximum(best, tl.max(tl.where(mask, values, -float("inf")), 0))
    out = partial + tl.program_id(0).to(tl.int64) * 2 * channels + c
    tl.store(out, tl.sum(sums, 0), c < channels)
    tl.store(out + channels, tl.max(best, 0), c < channels)


@triton.jit(do_not_specialize=["area"])
def planes_kernel(x, gate, planes, x_stride, area, channels,
                  MAX_PLANE: tl.constexpr, ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    x_stride = multiple_of(x_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    image, cell, exists = image_block(area, BLOCK_P)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    best = tl.full((BLOCK_P, BLOCK_C), -float("inf"), tl.float32)
    for offset in range(0, channels, BLOCK_C):
        c = offset + tl.arange(0, BLOCK_C)
        mask = exists[:, None] & (c < channels)[None, :]
        inner = load_tile(x, x_stride, image * area + cell, c, mask) * load_vector(gate + image * channels, c, channels, 0.0)
        sums += inner
        best = tl.where(mask & (inner > best), inner, best)
    tl.store(planes + (image * 2 + 1 - MAX_PLANE) * area + cell, tl.sum(sums, 1) / channels, exists)
    tl.store(planes + (image * 2 + MAX_PLANE) * area + cell, tl.max(best, 1), exists)


@triton.jit
def load_windows(plane, cell, exists, height, width, SIGN: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr):
    """[pixels, taps]: each pixel's window of a plane, mirrored if SIGN is −1."""
    tap = tl.arange(0, TAPS)
    y = (cell // width)[:, None] + SIGN * (tap // SIZE - SIZE // 2)[None, :]
    x = (cell % width)[:, None] + SIGN * (tap % SIZE - SIZE // 2)[None, :]
    inside = exists[:, None] & (tap < SIZE * SIZE)[None, :] & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return tl.load(plane + y * width + x, inside, other=0.0)


@triton.jit
def load_taps(weight, strides, plane, SIZE: tl.constexpr, TAPS: tl.constexpr):
    """[1, taps] of one plane, from a weight in any layout."""
    tap = tl.arange(0, TAPS)
    at = weight + plane * strides[1] + tap // SIZE * strides[2] + tap % SIZE * strides[3]
    return tl.load(at, tap < SIZE * SIZE, other=0.0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["height", "width"])
def logits_kernel(planes, weight, strides, bias, logits, height, width, SIZE: tl.constexpr, TAPS: tl.constexpr, BLOCK_P: tl.constexpr):
    area = height * width
    image, cell, exists = image_block(area, BLOCK_P)
    terms = tl.zeros((BLOCK_P, TAPS), tl.float32)
    for plane in tl.static_range(2):
        windows = load_windows(planes + (image * 2 + plane) * area, cell, exists, height, width, 1, SIZE, TAPS)
        terms += load_taps(weight, strides, plane, SIZE, TAPS) * windows
    total = tl.sum(terms, 1)
    if bias is not None:
        total += tl.load(bias).to(tl.float32)
    tl.store(logits + image * area + cell, total, exists)


@triton.jit(do_not_specialize=["area"])
def apply_kernel(x, gate, logits, out, x_stride, area, channels, ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    x_stride = multiple_of(x_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    image, cell, exists = image_block(area, BLOCK_P)
    p = image * area + cell
    c = block_range(1, BLOCK_C)
    mask = exists[:, None] & (c < channels)[None, :]
    y = load_tile(x, x_stride, p, c, mask) * load_vector(gate + image * channels, c, channels, 0.0)
    if logits is not None:
        y *= tl.sigmoid(tl.load(logits + p, exists, other=0.0))[:, None]
    store_tile(out, channels, p, c, mask, y)
# fmt: on
