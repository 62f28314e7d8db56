# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""SAC's passes around its two convs, in Triton. Maps without a stride are dense."""

import triton
import triton.language as tl

from agrikern.ops.atrous.arguments import POOL
from agrikern.ops.triton_common import (
    block_range,
    finish_tile,
    image_block,
    image_span,
    load_norm,
    load_tile,
    load_vector,
    multiple_of,
    store_tile,
)
from agrikern.ops.triton_vectors import LOADS, layer_gradient, load_row, load_tiles, sum_rows

RADIUS = tl.constexpr(POOL // 2)


# fmt: off
@triton.jit
def store_span_sums(partial, sums, c, channels):
    tl.store(partial + tl.program_id(0).to(tl.int64) * channels + c, tl.sum(sums, 0), c < channels)


@triton.jit(do_not_specialize=["area", "span"])
def sums_kernel(x, x_stride, ALIGN: tl.constexpr, partial, area, span, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    x_stride = multiple_of(x_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    image, begin, count = image_span(area, span)
    c = block_range(1, BLOCK_C)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in range(0, count, LOADS * BLOCK_P):
        values, _ = load_tiles(x, x_stride, image * area + begin + offset, count - offset, c, channels, BLOCK_P)
        sums += tl.sum(values, 0)
    store_span_sums(partial, sums, c, channels)


@triton.jit(do_not_specialize=["rows"])
def merge_kernel(partial, out, rows, channels, scale, BLOCK_C: tl.constexpr):
    # out[group] = scale · Σ partial[group, row]
    group = tl.program_id(0).to(tl.int64)
    c = block_range(1, BLOCK_C)
    total = scale * sum_rows(partial + group * rows * channels, channels, rows, c, channels, 64)
    tl.store(out + group * channels + c, total.to(out.dtype.element_ty), c < channels)


@triton.jit
def linear_kernel(vectors, weight, bias, out, channels, scale, TRANSPOSED: tl.constexpr, ALIGN: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_I: tl.constexpr):
    # out[image] = scale · weight · vectors[image] + bias, for a square weight
    channels = multiple_of(channels, ALIGN)
    row = tl.program_id(0).to(tl.int64) * channels
    o = block_range(1, BLOCK_O)
    products = tl.zeros((BLOCK_O, BLOCK_I), tl.float32)
    for offset in range(0, channels, BLOCK_I):
        i = offset + tl.arange(0, BLOCK_I).to(tl.int64)
        at = o[:, None] + i[None, :] * channels if TRANSPOSED else o[:, None] * channels + i[None, :]
        weights = tl.load(weight + at, (o < channels)[:, None] & (i < channels)[None, :], other=0.0)
        products += weights.to(tl.float32) * load_vector(vectors + row, i, channels, 0.0)
    tl.store(out + row + o, scale * tl.sum(products, 1) + load_row(bias, o, channels), o < channels)


@triton.jit(do_not_specialize=["batch"])
def linear_gradient_kernel(grad_offsets, mean, grad_weight, grad_bias, batch, channels):
    layer_gradient(tl.program_id(0), grad_offsets, mean, grad_weight, grad_bias, batch, channels, channels)


@triton.jit(do_not_specialize=["area"])
def context_kernel(x, offsets, direction, u, projected, x_stride, area, channels, ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # u = x + offsets, and projected = u · direction
    x_stride = multiple_of(x_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    image, cell, exists = image_block(area, BLOCK_P)
    p = image * area + cell
    products = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for start in range(0, channels, BLOCK_C):
        c = start + tl.arange(0, BLOCK_C)
        mask = exists[:, None] & (c < channels)[None, :]
        value = load_tile(x, x_stride, p, c, mask) + load_vector(offsets + image * channels, c, channels, 0.0)
        products += value * load_vector(direction, c, channels, 0.0)
        store_tile(u, channels, p, c, mask, value)
    tl.store(projected + p, tl.sum(products, 1), exists)


@triton.jit(do_not_specialize=["area"])
def offset_kernel(x, offsets, mean, var, weight, bias, eps, slope, ACT: tl.constexpr, area, channels,
                  ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # x becomes epilogue(x + offsets).
    channels = multiple_of(channels, ALIGN)
    image, cell, exists = image_block(area, BLOCK_P)
    p = image * area + cell
    c = block_range(1, BLOCK_C)
    mask = exists[:, None] & (c < channels)[None, :]
    z = load_tile(x, channels, p, c, mask) + load_vector(offsets + image * channels, c, channels, 0.0)
    norm = load_norm(mean, var, weight, bias, eps, c, channels)
    store_tile(x, channels, p, c, mask, finish_tile(z, norm, slope, ACT, None, 0, p, c, mask))


@triton.jit
def pool_axis(own, tap, size, stride, TRANSPOSED: tl.constexpr):
    """The tap'th output that reads input `own`, or else the tap'th input of output `own`; and how
    many times it does, since the border is reflected. The count is 0 outside the plane."""
    if TRANSPOSED:
        other = (tl.maximum(own - RADIUS, 0) + stride - 1) // stride + tap
        center = other * stride
        at = own
    else:
        other = own * stride - RADIUS + tap
        center = own * stride
        at = other
    count = (tl.abs(center - at) <= RADIUS).to(tl.int32)
    count += ((at > 0) & (center + at <= RADIUS)).to(tl.int32)
    count += ((at < size - 1) & (2 * (size - 1) - at - center <= RADIUS)).to(tl.int32)
    return other, tl.where((at >= 0) & (at < size) & (center < size), count, 0)


@triton.jit(do_not_specialize=["height", "width"])
def local_mean_kernel(plane, bias, out, height, width, STRIDE_Y: tl.constexpr, STRIDE_X: tl.constexpr,
                      TRANSPOSED: tl.constexpr, TAPS: tl.constexpr, BLOCK_P: tl.constexpr):
    # The reflected mean of a plane of height × width, or its gradient. A thread has a pixel.
    rows = tl.cdiv(height, STRIDE_Y)
    columns = tl.cdiv(width, STRIDE_X)
    out_width = width if TRANSPOSED else columns
    in_width = columns if TRANSPOSED else width
    out_area = height * width if TRANSPOSED else rows * columns
    in_area = rows * columns if TRANSPOSED else height * width
    image, cell, exists = image_block(out_area, BLOCK_P)
    total = tl.zeros((BLOCK_P,), tl.float32)
    for i in tl.static_range(TAPS):
        y, down = pool_axis(cell // out_width, i, height, STRIDE_Y, TRANSPOSED)
        for j in tl.static_range(TAPS):
            x, across = pool_axis(cell % out_width, j, width, STRIDE_X, TRANSPOSED)
            total += down * across * tl.load(plane + image * in_area + y * in_width + x, exists & (down * across > 0), other=0.0)
    total /= (2 * RADIUS + 1) * (2 * RADIUS + 1)
    if bias is not None:
        total += tl.load(bias).to(tl.float32)
    tl.store(out + image * out_area + cell, total, exists)


@triton.jit(do_not_specialize=["area", "span"])
def blend_kernel(near, far, switch, out, partial, area, span, channels, ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    channels = multiple_of(channels, ALIGN)
    image, begin, count = image_span(area, span)
    rows = tl.arange(0, BLOCK_P)
    c = block_range(1, BLOCK_C)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in range(0, count, BLOCK_P):
        p = image * area + begin + offset + rows
        exists = offset + rows < count
        mask = exists[:, None] & (c < channels)[None, :]
        s = tl.load(switch + p, exists, other=0.0)[:, None]
        o = s * load_tile(near, channels, p, c, mask) + (1 - s) * load_tile(far, channels, p, c, mask)
        store_tile(out, channels, p, c, mask, o)
        sums += o
    store_span_sums(partial, sums, c, channels)


@triton.jit(do_not_specialize=["height", "width"])
def blend_backward_kernel(grad, grad_stride, ALIGN: tl.constexpr, spread, near, far, switch, grad_near, grad_far, phases, grad_switch,
                          height, width, channels, RATE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # The blend's gradient is grad + spread. `phases` gets grad_far too, as gpu.py's _Phases holds it,
    # so the programs cover a map whose sides are rounded up to multiples of RATE.
    grad_stride = multiple_of(grad_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    rows = tl.cdiv(height, RATE)
    columns = tl.cdiv(width, RATE)
    image, cell, is_covered = image_block(rows * columns * RATE * RATE, BLOCK_P)
    y = cell // (columns * RATE)
    x = cell % (columns * RATE)
    p = image * height * width + (y * width + x)
    exists = is_covered & (y < height) & (x < width)
    in_phase = image * RATE * RATE * rows * columns + (((y % RATE * RATE + x % RATE) * rows + y // RATE) * columns + x // RATE)
    s = tl.load(switch + p, exists, other=0.0)[:, None]
    products = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    rest = tl.where(exists[:, None], 1 - s, 0.0)
    for start in range(0, channels, BLOCK_C):
        c = start + tl.arange(0, BLOCK_C)
        mask = exists[:, None] & (c < channels)[None, :]
        g = load_tile(grad, grad_stride, p, c, mask) + load_vector(spread + image * channels, c, channels, 0.0)
        products += g * (load_tile(near, channels, p, c, mask) - load_tile(far, channels, p, c, mask))
        store_tile(grad_near, channels, p, c, mask, g * s)
        store_tile(grad_far, channels, p, c, mask, g * rest)
        if phases is not None:
            store_tile(phases, channels, in_phase, c, is_covered[:, None] & (c < channels)[None, :], g * rest)
    tl.store(grad_switch + p, tl.sum(products, 1), exists)


@triton.jit
def phase_axis(at, size, STRIDE: tl.constexpr, RATE: tl.constexpr, PADDING: tl.constexpr, INVERSE: tl.constexpr):
    """Solves at + PADDING = RATE·place + STRIDE·phase, where STRIDE·INVERSE = 1 modulo RATE."""
    phase = (at + PADDING) % RATE * INVERSE % RATE
    rest = at + PADDING - STRIDE * phase
    return phase, rest // RATE, (rest >= 0) & (rest < size * RATE)


@triton.jit(do_not_specialize=["area", "span", "width", "phase_height", "phase_width"])
def join_gradients_kernel(grad_u, through_far, u, grad_projected, direction, partial, partial_direction, partial_bias,
                          area, span, width, phase_height, phase_width, channels,
                          STRIDE: tl.constexpr, RATE: tl.constexpr, PADDING: tl.constexpr, INVERSE: tl.constexpr,
                          ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # grad_u comes through the near conv, and gains what comes through the far one and the switch.
    # A local mean's weights add up to 1, so Σ grad_projected is the gradient of the switch's bias.
    channels = multiple_of(channels, ALIGN)
    image, begin, count = image_span(area, span)
    rows = tl.arange(0, BLOCK_P)
    c = block_range(1, BLOCK_C)
    along = load_vector(direction, c, channels, 0.0)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    moments = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    gains = tl.zeros((BLOCK_P, 1), tl.float32)
    for offset in range(0, count, BLOCK_P):
        cell = begin + offset + rows
        exists = offset + rows < count
        p = image * area + cell
        mask = exists[:, None] & (c < channels)[None, :]
        if RATE > 1:
            phase_y, y, is_row = phase_axis(cell // width, phase_height, STRIDE, RATE, PADDING, INVERSE)
            phase_x, x, is_column = phase_axis(cell % width, phase_width, STRIDE, RATE, PADDING, INVERSE)
            in_phase = image * RATE * RATE * phase_height * phase_width + (((phase_y * RATE + phase_x) * phase_height + y) * phase_width + x)
            far = load_tile(through_far, channels, in_phase, c, mask & (is_row & is_column)[:, None])
        else:
            far = load_tile(through_far, channels, p, c, mask)
        gain = tl.load(grad_projected + p, exists, other=0.0)[:, None]
        g = load_tile(grad_u, channels, p, c, mask) + far + gain * along
        moments += gain * load_tile(u, channels, p, c, mask)
        store_tile(grad_u, channels, p, c, mask, g)
        sums += g
        gains += gain
    store_span_sums(partial, sums, c, channels)
    store_span_sums(partial_direction, moments, c, channels)
    tl.store(partial_bias + tl.program_id(0), tl.sum(gains), tl.program_id(1) == 0)
# fmt: on
