# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""CBAM's forward pass in Triton. `planes` is [B, 2, H, W], without borders."""

import triton
import triton.language as tl

from agrikern.ops.triton_common import (
    block_range,
    image_block,
    image_span,
    load_tile,
    load_vector,
    store_tile,
)


# fmt: off
@triton.jit(do_not_specialize=["area", "span"])
def pool_kernel(x, x_stride, partial, area, span, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # partial[image, span] = (sum, maximum)
    image, begin, count = image_span(area, span)
    rows, c = tl.arange(0, BLOCK_P), block_range(1, BLOCK_C)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    best = tl.full((BLOCK_P, BLOCK_C), -float("inf"), tl.float32)
    for offset in range(0, count, BLOCK_P):
        mask = (offset + rows < count)[:, None] & (c < channels)[None, :]
        value = load_tile(x, x_stride, image * area + begin + offset + rows, c, mask)
        sums += value
        best = tl.where(mask & (value > best), value, best)
    out = partial + tl.program_id(0).to(tl.int64) * 2 * channels + c
    tl.store(out, tl.sum(sums, 0), c < channels)
    tl.store(out + channels, tl.max(best, 0), c < channels)


@triton.jit(do_not_specialize=["area", "spans"])
def mlp_kernel(partial, first, first_bias, second, second_bias, pooled, gate, area, spans, channels, hidden, slope,
               WITH_MAX: tl.constexpr, HARD: tl.constexpr,
               SPANS: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_C: tl.constexpr):
    # A program gives BLOCK_C gates of one image. With two layers it works out the whole hidden
    # vector again, which is cheaper than another launch; with one, its rows are its own gates.
    image, own = tl.program_id(0).to(tl.int64), block_range(1, BLOCK_C)
    h = own if second is None else tl.arange(0, BLOCK_H)
    s = tl.arange(0, SPANS)
    of_mean = tl.reshape(load_vector(first_bias, h, hidden, 0.0), h.shape)
    of_max = of_mean
    for offset in range(0, channels, BLOCK_C):
        c = offset + tl.arange(0, BLOCK_C)
        mask = (s < spans)[:, None] & (c < channels)[None, :]
        mean = tl.sum(load_tile(partial, 2 * channels, image * spans + s, c, mask), 0) / area
        best = tl.max(tl.where((s < spans)[:, None], load_tile(partial + channels, 2 * channels, image * spans + s, c, mask), -float("inf")), 0)
        if offset == tl.program_id(1) * BLOCK_C:
            tl.store(pooled + image * 2 * channels + c, mean, c < channels)
            tl.store(pooled + (image * 2 + 1) * channels + c, best, c < channels)
        weights = load_tile(first, channels, h, c, (h < hidden)[:, None] & (c < channels)[None, :])
        of_mean += tl.sum(weights * mean[None, :], 1)
        of_max += tl.sum(weights * best[None, :], 1)
    if second is None:
        logit = of_mean + of_max if WITH_MAX else of_mean
    else:
        active = tl.where(of_mean < 0, of_mean * slope, of_mean)
        if WITH_MAX:
            active += tl.where(of_max < 0, of_max * slope, of_max)
        last = load_tile(second, hidden, own, h, (own < channels)[:, None] & (h < hidden)[None, :])
        bias = tl.reshape(load_vector(second_bias, own, channels, 0.0), own.shape)
        logit = tl.sum(last * active[None, :], 1) + (1 + WITH_MAX) * bias
    a = tl.where(logit < -3, 0.0, tl.where(logit > 3, 1.0, logit / 6 + 0.5)) if HARD else tl.sigmoid(logit)
    tl.store(gate + image * channels + own, a, own < channels)


@triton.jit(do_not_specialize=["area"])
def planes_kernel(x, x_stride, gate, planes, area, channels,
                  MAX_PLANE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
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


@triton.jit(do_not_specialize=["height", "width"])
def logits_kernel(planes, weight, bias, logits, height, width, SIZE: tl.constexpr, TAPS: tl.constexpr, BLOCK_P: tl.constexpr):
    area = height * width
    image, cell, exists = image_block(area, BLOCK_P)
    terms = tl.zeros((BLOCK_P, TAPS), tl.float32)
    for plane in tl.static_range(2):
        taps = load_vector(weight + plane * SIZE * SIZE, tl.arange(0, TAPS), SIZE * SIZE, 0.0)
        terms += taps * load_windows(planes + (image * 2 + plane) * area, cell, exists, height, width, 1, SIZE, TAPS)
    total = tl.sum(terms, 1)
    if bias is not None:
        total += tl.load(bias).to(tl.float32)
    tl.store(logits + image * area + cell, total, exists)


@triton.jit(do_not_specialize=["area"])
def apply_kernel(x, x_stride, gate, logits, out, area, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    image, cell, exists = image_block(area, BLOCK_P)
    p, c = image * area + cell, block_range(1, BLOCK_C)
    mask = exists[:, None] & (c < channels)[None, :]
    y = load_tile(x, x_stride, p, c, mask) * load_vector(gate + image * channels, c, channels, 0.0)
    if logits is not None:
        y *= tl.sigmoid(tl.load(logits + p, exists, other=0.0))[:, None]
    store_tile(out, channels, p, c, mask, y)
# fmt: on
