# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""The channel gate's MLP in Triton, in two launches each way.

A program has BLOCK_C channels of one image. The first launch merges their spans and takes their
part of a product over all the channels; the second adds up those parts. Vectors have two rows an
image, for the mean and the maximum. Without `second`, the hidden vector is the logits.
"""

import triton
import triton.language as tl

from agrikern.ops.triton_common import block_range, load_tile, multiple_of
from agrikern.ops.triton_vectors import load_row, sum_rows

PARTS = tl.constexpr(16)  # that are added at a time: those of 512 channels


# fmt: off
@triton.jit
def own_parts(parts, hidden, ROWS: tl.constexpr):
    """In [B, channel blocks, ROWS, hidden]."""
    return parts + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * ROWS * hidden


@triton.jit
def sum_parts(parts, row, h, hidden, ROWS: tl.constexpr):
    first = parts + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) * ROWS + row) * hidden
    return sum_rows(first, ROWS * hidden, tl.num_programs(1), h, hidden, PARTS)


@triton.jit
def load_spans(partial, stride, spans, c, channels, NEUTRAL: tl.constexpr, SPANS: tl.constexpr):
    s = tl.arange(0, SPANS)
    at = partial + (tl.program_id(0).to(tl.int64) * spans + s)[:, None] * stride + c[None, :]
    return tl.load(at, (s < spans)[:, None] & (c < channels)[None, :], other=NEUTRAL)


@triton.jit
def store_pair(vectors, c, channels, of_mean, of_max):
    at = vectors + tl.program_id(0).to(tl.int64) * 2 * channels + c
    tl.store(at, of_mean, c < channels)
    tl.store(at + channels, of_max, c < channels)


@triton.jit
def load_pair(vectors, c, channels):
    at = vectors + tl.program_id(0).to(tl.int64) * 2 * channels
    return load_row(at, c, channels), load_row(at + channels, c, channels)


@triton.jit(do_not_specialize=["area", "spans"])
def hidden_kernel(partial, first, pooled, parts, area, spans, channels, hidden,
                  SPANS: tl.constexpr, ALIGN: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_C: tl.constexpr):
    channels = multiple_of(channels, ALIGN)
    hidden = multiple_of(hidden, ALIGN)
    c = block_range(1, BLOCK_C)
    mean = tl.sum(load_spans(partial, 2 * channels, spans, c, channels, 0.0, SPANS), 0) / area
    best = tl.max(load_spans(partial + channels, 2 * channels, spans, c, channels, -float("inf"), SPANS), 0)
    best = tl.where(c < channels, best, 0.0)
    store_pair(pooled, c, channels, mean, best)
    out = own_parts(parts, hidden, 2)
    for offset in range(0, hidden, BLOCK_H):
        h = offset + tl.arange(0, BLOCK_H).to(tl.int64)
        weights = load_tile(first, channels, h, c, (h < hidden)[:, None] & (c < channels)[None, :])
        tl.store(out + h, tl.sum(weights * mean[None, :], 1), h < hidden)
        tl.store(out + hidden + h, tl.sum(weights * best[None, :], 1), h < hidden)


@triton.jit
def first_layer(parts, first_bias, h, hidden):
    bias = load_row(first_bias, h, hidden)
    return sum_parts(parts, 0, h, hidden, 2) + bias, sum_parts(parts, 1, h, hidden, 2) + bias


@triton.jit
def mlp_kernel(parts, first_bias, second, second_bias, before, active, gate, channels, hidden, slope,
               WITH_MAX: tl.constexpr, HARD: tl.constexpr, ALIGN: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_C: tl.constexpr):
    # `before` and `active` keep the hidden vectors on either side of the activation.
    channels = multiple_of(channels, ALIGN)
    hidden = multiple_of(hidden, ALIGN)
    c = block_range(1, BLOCK_C)
    if second is None:
        of_mean, of_max = first_layer(parts, first_bias, c, hidden)
        logit = of_mean + of_max if WITH_MAX else of_mean
    else:
        logit = (2 if WITH_MAX else 1) * load_row(second_bias, c, channels)
        for offset in range(0, hidden, BLOCK_H):
            h = offset + tl.arange(0, BLOCK_H)
            weights = load_tile(second, hidden, c, h, (c < channels)[:, None] & (h < hidden)[None, :])
            u_mean, u_max = first_layer(parts, first_bias, h, hidden)
            a_mean = tl.where(u_mean < 0, u_mean * slope, u_mean)
            a_max = tl.where(u_max < 0, u_max * slope, u_max)
            if tl.program_id(1) == 0:
                store_pair(before, h, hidden, u_mean, u_max)
                store_pair(active, h, hidden, a_mean, a_max)
            logit += tl.sum(weights * (a_mean + a_max if WITH_MAX else a_mean)[None, :], 1)
    a = tl.where(logit < -3, 0.0, tl.where(logit > 3, 1.0, logit / 6 + 0.5)) if HARD else tl.sigmoid(logit)
    tl.store(gate + tl.program_id(0).to(tl.int64) * channels + c, a, c < channels)


@triton.jit(do_not_specialize=["spans"])
def hidden_gradient_kernel(partial, partial_ties, gate, second, grad_logits, ties, parts, spans, channels, hidden,
                           WITH_MAX: tl.constexpr, HARD: tl.constexpr, SHARED: tl.constexpr,
                           SPANS: tl.constexpr, ALIGN: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_C: tl.constexpr):
    channels = multiple_of(channels, ALIGN)
    hidden = multiple_of(hidden, ALIGN)
    c = block_range(1, BLOCK_C)
    row = tl.program_id(0).to(tl.int64) * channels
    a = load_row(gate + row, c, channels)
    g = tl.sum(load_spans(partial, channels, spans, c, channels, 0.0, SPANS), 0)
    g *= tl.where((a > 0) & (a < 1), 1 / 6, 0.0) if HARD else a * (1 - a)
    store_pair(grad_logits, c, channels, g, g if WITH_MAX else tl.zeros_like(g))
    found = load_spans(partial_ties, channels, spans, c, channels, 0.0 if SHARED else float("inf"), SPANS)
    tl.store(ties + row + c, tl.sum(found, 0) if SHARED else tl.min(found, 0), c < channels)
    if second is not None:
        for offset in range(0, hidden, BLOCK_H):
            h = offset + tl.arange(0, BLOCK_H)
            weights = load_tile(second, hidden, c, h, (c < channels)[:, None] & (h < hidden)[None, :])
            tl.store(own_parts(parts, hidden, 1) + h, tl.sum(weights * g[:, None], 0), h < hidden)


@triton.jit(do_not_specialize=["area"])
def pooled_gradient_kernel(parts, before, first, ties, grad_hidden, grad_pooled, area, channels, hidden, slope,
                           WITH_MAX: tl.constexpr, SHARED: tl.constexpr, ALIGN: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_C: tl.constexpr):
    # It writes `grad_hidden` if there is an activation, and otherwise reads it.
    # `grad_pooled` is what each pixel gets of the mean's gradient, and each maximum of its own.
    channels = multiple_of(channels, ALIGN)
    hidden = multiple_of(hidden, ALIGN)
    c = block_range(1, BLOCK_C)
    of_mean = tl.zeros((BLOCK_C,), tl.float32)
    of_max = tl.zeros((BLOCK_C,), tl.float32)
    for offset in range(0, hidden, BLOCK_H):
        h = offset + tl.arange(0, BLOCK_H).to(tl.int64)
        weights = load_tile(first, channels, h, c, (h < hidden)[:, None] & (c < channels)[None, :])
        if before is None:
            g_mean, g_max = load_pair(grad_hidden, h, hidden)
        else:
            u_mean, u_max = load_pair(before, h, hidden)
            g = sum_parts(parts, 0, h, hidden, 1)
            g_mean = tl.where(u_mean > 0, g, g * slope)
            g_max = tl.where(u_max > 0, g, g * slope) if WITH_MAX else tl.zeros_like(g)
            if tl.program_id(1) == 0:
                store_pair(grad_hidden, h, hidden, g_mean, g_max)
        of_mean += tl.sum(weights * g_mean[:, None], 0)
        of_max += tl.sum(weights * g_max[:, None], 0)
    if SHARED:
        of_max /= tl.load(ties + tl.program_id(0).to(tl.int64) * channels + c, c < channels, other=1.0)
    store_pair(grad_pooled, c, channels, of_mean / area, of_max)
# fmt: on
