# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""BiFPN's weighted sum, and its weighted concatenation as a scaled filter, in Triton."""

import triton
import triton.language as tl

from agrikern.ops.bifpn import MAX_SOURCES
from agrikern.ops.bifpn.reference import NORMALIZATIONS
from agrikern.ops.triton_common import (
    activate,
    activation_gradient,
    block_range,
    coarse_pixel,
    load_tile,
    multiple_of,
    store_tile,
)
from agrikern.ops.triton_vectors import load_row, sum_rows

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
def store_dots(partial, dots):
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(partial + program * SLOTS + tl.arange(0, SLOTS), dots)


@triton.jit
def mix(sources, strides, shares, fine, coarse, c, mask, UPSAMPLED: tl.constexpr, ALIGN: tl.constexpr):
    total = tl.zeros(mask.shape, tl.float32)
    for i in tl.static_range(len(sources)):
        total += share_of(shares, i) * load_tile(sources[i], multiple_of(strides[i], ALIGN), coarse if UPSAMPLED >> i & 1 else fine, c, mask)
    return total


@triton.jit(do_not_specialize=["pixels", "width"])
def forward_kernel(sources, weights, out, strides, pixels, width, channels, ALIGN: tl.constexpr,
                   NORMALIZATION: tl.constexpr, eps, ACT: tl.constexpr, slope,
                   UPSAMPLED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    channels = multiple_of(channels, ALIGN)
    p = block_range(0, BLOCK_P)
    c = block_range(1, BLOCK_C)
    mask = (p < pixels)[:, None] & (c < channels)[None, :]
    coarse = coarse_pixel(p, width)
    total = mix(sources, strides, load_shares(weights, eps, len(sources), NORMALIZATION), p, coarse, c, mask, UPSAMPLED, ALIGN)
    store_tile(out, channels, p, c, mask, activate(total, slope, ACT))


@triton.jit(do_not_specialize=["cells", "width"])
def backward_kernel(grad, grad_stride, ALIGN: tl.constexpr, sources, weights, grads, partial, strides, cells, width, channels,
                    NORMALIZATION: tl.constexpr, eps, ACT: tl.constexpr, slope,
                    UPSAMPLED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # A cell is a 2×2 square if any source is upsampled, so one program owns each coarse gradient.
    SIDE: tl.constexpr = 2 if UPSAMPLED else 1
    grad_stride = multiple_of(grad_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    cell = block_range(0, BLOCK_P)
    c = block_range(1, BLOCK_C)
    mask = (cell < cells)[:, None] & (c < channels)[None, :]
    shares = load_shares(weights, eps, len(sources), NORMALIZATION)
    square = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    dots = tl.zeros((BLOCK_P, SLOTS), tl.float32)
    first = 4 * cell - 2 * (cell % (width // 2)) if UPSAMPLED else cell
    for corner in range(SIDE * SIDE):
        p = first + corner // 2 * width + corner % 2
        total = mix(sources, strides, shares, p, cell, c, mask, UPSAMPLED, ALIGN)
        g = activation_gradient(total, load_tile(grad, grad_stride, p, c, mask), slope, ACT)
        square += g
        for i in tl.static_range(len(sources)):
            x = load_tile(sources[i], multiple_of(strides[i], ALIGN), cell if UPSAMPLED >> i & 1 else p, c, mask)
            dots += tl.where(tl.arange(0, SLOTS)[None, :] == i, tl.sum(g * x, 1)[:, None], 0.0)
            if not UPSAMPLED >> i & 1:
                store_tile(grads[i], channels, p, c, mask, g * share_of(shares, i))
    for i in tl.static_range(len(sources)):
        if UPSAMPLED >> i & 1:
            store_tile(grads[i], channels, cell, c, mask, square * share_of(shares, i))
    store_dots(partial, tl.sum(dots, 0))


@triton.jit
def column_scales(shares, starts, places, c):
    """[columns, SLOTS]: which share each of a filter's columns takes; and its scale. A place of −1 is none."""
    place = tl.zeros(c.shape, tl.int32)
    for i in tl.static_range(len(starts)):
        place = tl.where(c >= starts[i], places[i], place)
    chosen = place[:, None] == tl.arange(0, SLOTS)[None, :]
    return chosen, tl.where(place < 0, 1.0, tl.sum(tl.where(chosen, shares[None, :], 0.0), 1))[None, :]


@triton.jit
def scale_filter_kernel(filter_, weights, out, rows, columns, starts, places, eps,
                        COUNT: tl.constexpr, NORMALIZATION: tl.constexpr, ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    columns = multiple_of(columns, ALIGN)
    r = block_range(0, BLOCK_P)
    c = block_range(1, BLOCK_C)
    mask = (r < rows)[:, None] & (c < columns)[None, :]
    _, scales = column_scales(load_shares(weights, eps, COUNT, NORMALIZATION), starts, places, c)
    store_tile(out, columns, r, c, mask, load_tile(filter_, columns, r, c, mask) * scales)


@triton.jit
def scale_filter_backward_kernel(grad, filter_, weights, grad_filter, partial, rows, columns, starts, places, eps,
                                 COUNT: tl.constexpr, NORMALIZATION: tl.constexpr, ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    columns = multiple_of(columns, ALIGN)
    r = block_range(0, BLOCK_P)
    c = block_range(1, BLOCK_C)
    mask = (r < rows)[:, None] & (c < columns)[None, :]
    chosen, scales = column_scales(load_shares(weights, eps, COUNT, NORMALIZATION), starts, places, c)
    g = load_tile(grad, columns, r, c, mask)
    products = tl.sum(g * load_tile(filter_, columns, r, c, mask), 0)
    store_tile(grad_filter, columns, r, c, mask, g * scales)
    store_dots(partial, tl.sum(tl.where(chosen, products[:, None], 0.0), 0))


@triton.jit(do_not_specialize=["programs"])
def shares_gradient_kernel(partial, weights, grad_weights, programs, eps, COUNT: tl.constexpr, NORMALIZATION: tl.constexpr):
    # From the programs' parts of the shares' gradient d. With ŵ = w / (Σf(w) + eps), dw = (d − f′(w)·Σd·ŵ) / (Σf(w) + eps).
    slot = tl.arange(0, SLOTS)
    d = sum_rows(partial, SLOTS, programs, slot, SLOTS, 512)
    w = load_row(weights, slot, COUNT)
    shares = load_shares(weights, eps, COUNT, NORMALIZATION)
    common = tl.sum(d * shares, 0)
    if NORMALIZATION == SOFTMAX:
        d = shares * (d - common)
    elif NORMALIZATION == SILU:
        s = tl.sigmoid(w)
        d = (d - common * s * (1 + w * (1 - s))) / (tl.sum(w * s, 0) + eps)
    elif NORMALIZATION == RELU:
        d = tl.where(w <= 0, 0.0, (d - common) / (tl.sum(tl.where(w < 0, 0.0, w), 0) + eps))
    elif NORMALIZATION != NONE:
        d = (d - common) / (tl.sum(w, 0) + eps)
    tl.store(grad_weights + slot, d.to(grad_weights.dtype.element_ty), slot < COUNT)
# fmt: on
