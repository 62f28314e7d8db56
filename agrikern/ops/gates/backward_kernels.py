# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""CBAM's backward pass in Triton. csrc/cpu/gates_backward.cpp has the formulas."""

import triton
import triton.language as tl

from agrikern.ops.gates.forward_kernels import load_taps, load_windows
from agrikern.ops.triton_common import (
    block_range,
    image_block,
    image_span,
    load_tile,
    load_vector,
    multiple_of,
    store_tile,
)
from agrikern.ops.triton_vectors import layer_gradient, sum_all


# fmt: off
@triton.jit
def no_ties(BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, SHARED: tl.constexpr):
    return tl.full((BLOCK_P, BLOCK_C), 0.0 if SHARED else float("inf"), tl.float32)


@triton.jit
def note_ties(ties, is_max, position, SHARED: tl.constexpr):
    """Counts the maxima if they share the gradient, and otherwise keeps the first position."""
    return ties + is_max.to(tl.float32) if SHARED else tl.where(is_max, tl.minimum(ties, position.to(tl.float32)), ties)


@triton.jit(do_not_specialize=["area"])
def logit_gradient_kernel(grad, grad_stride, ALIGN: tl.constexpr, x, gate, planes, logits, grad_logits, ties, x_stride, area, channels,
                          MAX_PLANE: tl.constexpr, SHARED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    grad_stride = multiple_of(grad_stride, ALIGN)
    x_stride = multiple_of(x_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    image, cell, exists = image_block(area, BLOCK_P)
    p = image * area + cell
    best = tl.load(planes + (image * 2 + MAX_PLANE) * area + cell, exists, other=0.0)[:, None]
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    found = no_ties(BLOCK_P, BLOCK_C, SHARED)
    for offset in range(0, channels, BLOCK_C):
        c = offset + tl.arange(0, BLOCK_C)
        mask = exists[:, None] & (c < channels)[None, :]
        inner = load_tile(x, x_stride, p, c, mask) * load_vector(gate + image * channels, c, channels, 0.0)
        sums += inner * load_tile(grad, grad_stride, p, c, mask)
        found = note_ties(found, mask & (inner == best), c[None, :], SHARED)
    s = tl.sigmoid(tl.load(logits + p, exists, other=0.0))
    tl.store(grad_logits + p, s * (1 - s) * tl.sum(sums, 1), exists)
    tl.store(ties + p, tl.sum(found, 1) if SHARED else tl.min(found, 1), exists)


@triton.jit(do_not_specialize=["height", "width"])
def conv_gradient_kernel(grad_logits, planes, weight, strides, grad_planes, partial, height, width,
                         SIZE: tl.constexpr, TAPS: tl.constexpr, BLOCK_P: tl.constexpr):
    # One mirrored window of the logits' gradient serves both planes and both gradients.
    # `partial` has a row for each tap and a last one for the bias, and a column for each program.
    area = height * width
    tap = tl.arange(0, TAPS)
    image, cell, exists = image_block(area, BLOCK_P)
    windows = load_windows(grad_logits + image * area, cell, exists, height, width, -1, SIZE, TAPS)
    column = partial + tl.program_id(0)
    columns = tl.num_programs(0).to(tl.int64)
    for plane in tl.static_range(2):
        here = (image * 2 + plane) * area + cell
        tl.store(grad_planes + here, tl.sum(windows * load_taps(weight, strides, plane, SIZE, TAPS), 1), exists)
        products = windows * tl.load(planes + here, exists, other=0.0)[:, None]
        tl.store(column + (plane * SIZE * SIZE + tap) * columns, tl.sum(products, 0), tap < SIZE * SIZE)
    tl.store(column + 2 * SIZE * SIZE * columns, tl.sum(tl.load(grad_logits + image * area + cell, exists, other=0.0), 0))


@triton.jit
def inner_gradient(g, inner, logits, planes, grad_planes, ties, image, cell, exists, c, area, channels,
                   MAX_PLANE: tl.constexpr, SHARED: tl.constexpr):
    """The gradient of a · x."""
    if logits is not None:
        p = image * area + cell
        at_max = (image * 2 + MAX_PLANE) * area + cell
        tie = tl.load(ties + p, exists, other=1.0)[:, None]
        from_max = tl.load(grad_planes + at_max, exists, other=0.0)[:, None]
        if SHARED:
            routed = tl.where(inner == tl.load(planes + at_max, exists, other=0.0)[:, None], from_max / tie, 0.0)
        else:
            routed = tl.where(c[None, :].to(tl.float32) == tie, from_max, 0.0)
        from_mean = tl.load(grad_planes + at_max + (1 - 2 * MAX_PLANE) * area, exists, other=0.0)[:, None] / channels
        g = g * tl.sigmoid(tl.load(logits + p, exists, other=0.0))[:, None] + from_mean + routed
    return g


@triton.jit(do_not_specialize=["area", "span"])
def gate_gradient_kernel(grad, grad_stride, ALIGN: tl.constexpr, x, pooled, gate, planes, logits, grad_planes, pixel_ties,
                         partial, ties, x_stride, area, span, channels,
                         MAX_PLANE: tl.constexpr, PIXEL_SHARED: tl.constexpr, SHARED: tl.constexpr,
                         BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    grad_stride = multiple_of(grad_stride, ALIGN)
    x_stride = multiple_of(x_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    image, begin, count = image_span(area, span)
    rows = tl.arange(0, BLOCK_P)
    c = block_range(1, BLOCK_C)
    a = load_vector(gate + image * channels, c, channels, 0.0)
    best = load_vector(pooled + (image * 2 + 1) * channels, c, channels, 0.0)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    found = no_ties(BLOCK_P, BLOCK_C, SHARED)
    for offset in range(0, count, BLOCK_P):
        cell = begin + offset + rows
        exists = offset + rows < count
        mask = exists[:, None] & (c < channels)[None, :]
        value = load_tile(x, x_stride, image * area + cell, c, mask)
        g = load_tile(grad, grad_stride, image * area + cell, c, mask)
        sums += value * inner_gradient(g, a * value, logits, planes, grad_planes, pixel_ties, image, cell, exists, c, area, channels, MAX_PLANE, PIXEL_SHARED)
        found = note_ties(found, mask & (value == best), cell[:, None], SHARED)
    here = tl.program_id(0).to(tl.int64) * channels + c
    tl.store(partial + here, tl.sum(sums, 0), c < channels)
    tl.store(ties + here, tl.sum(found, 0) if SHARED else tl.min(found, 0), c < channels)


@triton.jit(do_not_specialize=["area"])
def input_gradient_kernel(grad, grad_stride, ALIGN: tl.constexpr, x, pooled, gate, planes, logits, grad_planes, pixel_ties,
                          grad_pooled, ties, grad_x, x_stride, area, channels,
                          MAX_PLANE: tl.constexpr, PIXEL_SHARED: tl.constexpr, SHARED: tl.constexpr,
                          BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    grad_stride = multiple_of(grad_stride, ALIGN)
    x_stride = multiple_of(x_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    image, cell, exists = image_block(area, BLOCK_P)
    p = image * area + cell
    c = block_range(1, BLOCK_C)
    mask = exists[:, None] & (c < channels)[None, :]
    value = load_tile(x, x_stride, p, c, mask)
    a = load_vector(gate + image * channels, c, channels, 0.0)
    g = load_tile(grad, grad_stride, p, c, mask)
    g = a * inner_gradient(g, a * value, logits, planes, grad_planes, pixel_ties, image, cell, exists, c, area, channels, MAX_PLANE, PIXEL_SHARED)
    if SHARED:
        takes = value == load_vector(pooled + (image * 2 + 1) * channels, c, channels, 0.0)
    else:
        takes = cell[:, None].to(tl.float32) == load_vector(ties + image * channels, c, channels, 0.0)
    g += load_vector(grad_pooled + image * 2 * channels, c, channels, 0.0)
    g += tl.where(takes, load_vector(grad_pooled + (image * 2 + 1) * channels, c, channels, 0.0), 0.0)
    store_tile(grad_x, channels, p, c, mask, g)


@triton.jit(do_not_specialize=["rows", "columns", "first_tiles", "second_tiles"])
def weight_gradients_kernel(pooled, active, grad_hidden, grad_logits, partial,
                            grad_first, grad_first_bias, grad_second, grad_second_bias, grad_weight, grad_strides, grad_bias,
                            rows, columns, channels, hidden, first_tiles, second_tiles, SIZE: tl.constexpr):
    # The programs take the first layer's tiles, then the second's, then a row each of the conv's `partial`.
    job = tl.program_id(0)
    if job < first_tiles:
        layer_gradient(job, grad_hidden, pooled, grad_first, grad_first_bias, rows, hidden, channels)
    elif job < first_tiles + second_tiles:
        if grad_second is not None:
            layer_gradient(job - first_tiles, grad_logits, active, grad_second, grad_second_bias, rows, channels, hidden)
    elif partial is not None:
        tap = job - first_tiles - second_tiles
        total = sum_all(partial + tap.to(tl.int64) * columns, columns)
        at = tap // (SIZE * SIZE) * grad_strides[1] + tap // SIZE % SIZE * grad_strides[2] + tap % SIZE * grad_strides[3]
        tl.store(grad_weight + at, total.to(grad_weight.dtype.element_ty), tap < 2 * SIZE * SIZE)
        if grad_bias is not None:
            tl.store(grad_bias, total.to(grad_bias.dtype.element_ty), tap == 2 * SIZE * SIZE)
# fmt: on
