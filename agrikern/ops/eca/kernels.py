# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""ECA in Triton, but for the forward passes over the map, which are CBAM's."""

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
from agrikern.ops.triton_vectors import sum_all


# fmt: off
@triton.jit
def add_spans(partial, pitch, spans, c, channels, SPANS: tl.constexpr):
    """[channels] of this program's image, with zero in the conv's padding."""
    span = tl.arange(0, SPANS)
    mask = (span < spans)[:, None] & ((c >= 0) & (c < channels))[None, :]
    return tl.sum(load_tile(partial, pitch, tl.program_id(0).to(tl.int64) * spans + span, c, mask), 0)


@triton.jit(do_not_specialize=["area", "spans"])
def gate_kernel(pools, weight, bias, means, gate, area, spans, channels, SIZE: tl.constexpr, SPANS: tl.constexpr, BLOCK_C: tl.constexpr):
    # pools[image, span] = (sum, maximum)
    c = block_range(1, BLOCK_C)
    mine = tl.program_id(0).to(tl.int64) * channels + c
    logits = tl.zeros((BLOCK_C,), tl.float32)
    for tap in tl.static_range(SIZE):
        mean = add_spans(pools, 2 * channels, spans, c + (tap - SIZE // 2), channels, SPANS) / area
        logits += tl.load(weight + tap).to(tl.float32) * mean
        if tap == SIZE // 2:
            tl.store(means + mine, mean, c < channels)
    if bias is not None:
        logits += tl.load(bias).to(tl.float32)
    tl.store(gate + mine, tl.sigmoid(logits), c < channels)


@triton.jit(do_not_specialize=["area", "span"])
def products_kernel(grad, grad_stride, ALIGN: tl.constexpr, x, partial, x_stride, area, span, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # partial[image, span] = Σ g·x
    grad_stride = multiple_of(grad_stride, ALIGN)
    x_stride = multiple_of(x_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    image, begin, count = image_span(area, span)
    c = block_range(1, BLOCK_C)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in range(0, count, BLOCK_P):
        cell = offset + tl.arange(0, BLOCK_P)
        p = image * area + begin + cell
        mask = (cell < count)[:, None] & (c < channels)[None, :]
        sums += load_tile(grad, grad_stride, p, c, mask) * load_tile(x, x_stride, p, c, mask)
    tl.store(partial + tl.program_id(0).to(tl.int64) * channels + c, tl.sum(sums, 0), c < channels)


@triton.jit(do_not_specialize=["area", "spans"])
def mean_gradient_kernel(products, weight, means, gate, from_means, tap_sums, area, spans, channels,
                         SIZE: tl.constexpr, SPANS: tl.constexpr, BLOCK_C: tl.constexpr):
    # d logit = a(1 − a) · Σ g·x. tap_sums[tap, program] is a part of a tap's gradient, and its last row is the bias's.
    c = block_range(1, BLOCK_C)
    first = tl.program_id(0).to(tl.int64) * channels
    programs = tl.num_programs(0).to(tl.int64) * tl.num_programs(1)
    mine = tap_sums + tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    mean = tl.load(means + first + c, c < channels, other=0.0)
    grad_mean = tl.zeros((BLOCK_C,), tl.float32)
    for tap in tl.static_range(SIZE):
        reader = c - (tap - SIZE // 2)
        a = tl.load(gate + first + reader, (reader >= 0) & (reader < channels), other=0.0)
        grad_logit = add_spans(products, channels, spans, reader, channels, SPANS) * a * (1 - a)
        grad_mean += tl.load(weight + tap).to(tl.float32) * grad_logit
        tl.store(mine + tap * programs, tl.sum(grad_logit * mean, 0))
        if tap == SIZE // 2:
            tl.store(mine + SIZE * programs, tl.sum(grad_logit, 0))
    tl.store(from_means + first + c, grad_mean / area, c < channels)


@triton.jit(do_not_specialize=["parts"])
def tap_gradient_kernel(tap_sums, grad_weight, grad_bias, parts, SIZE: tl.constexpr):
    tap = tl.program_id(0)
    total = sum_all(tap_sums + tap.to(tl.int64) * parts, parts)
    tl.store(grad_weight + tap, total.to(grad_weight.dtype.element_ty), tap < SIZE)
    if grad_bias is not None:
        tl.store(grad_bias, total.to(grad_bias.dtype.element_ty), tap == SIZE)


@triton.jit(do_not_specialize=["area"])
def input_gradient_kernel(grad, grad_stride, ALIGN: tl.constexpr, gate, from_means, grad_x, area, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # dx = a·g + d mean / N
    grad_stride = multiple_of(grad_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    image, cell, exists = image_block(area, BLOCK_P)
    p = image * area + cell
    c = block_range(1, BLOCK_C)
    mask = exists[:, None] & (c < channels)[None, :]
    direct = load_tile(grad, grad_stride, p, c, mask) * load_vector(gate + image * channels, c, channels, 0.0)
    store_tile(grad_x, channels, p, c, mask, direct + load_vector(from_means + image * channels, c, channels, 0.0))
# fmt: on
