# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""Coordinate attention's passes over the map, in Triton.

A program takes a patch of [rows, columns, channels], so that it reads each strip's gates once.
Strips are [B·H + B·W, C], of which the first `rows` are the rows.
"""

import triton
import triton.language as tl

from agrikern.ops.triton_common import block_range, load_tile, multiple_of, store_tile


# fmt: off
@triton.jit
def locate(height, width, rows, channels, SIDE: tl.constexpr, BLOCK_C: tl.constexpr):
    """This program's patch: its strips' numbers and masks, its pixels, and its place in the image."""
    down = tl.cdiv(height, SIDE)
    across = tl.cdiv(width, SIDE)
    image = (tl.program_id(0) // (down * across)).to(tl.int64)
    top = tl.program_id(0) // across % down
    left = tl.program_id(0) % across
    y = top * SIDE + tl.arange(0, SIDE)
    x = left * SIDE + tl.arange(0, SIDE)
    c = block_range(1, BLOCK_C)
    row = image * height + y
    column = rows + image * width + x
    has_row = (y < height)[:, None] & (c < channels)[None, :]
    has_column = (x < width)[:, None] & (c < channels)[None, :]
    pixels = (row[:, None] * width + x[None, :])[:, :, None]
    return row, column, c, has_row, has_column, pixels, top, left


@triton.jit
def load_patch(x, stride, pixels, c, mask):
    return tl.load(x + pixels * stride + c[None, None, :], mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["height", "width", "rows", "strips"])
def strip_sums_kernel(grad, grad_stride, ALIGN: tl.constexpr, x, gates, partial, x_stride, height, width, rows, strips, channels,
                      SIDE: tl.constexpr, BLOCK_C: tl.constexpr):
    # partial[part, strip] is one patch's Σ x, or with a gradient its Σ g·x·(the crossing strip's gate).
    channels = multiple_of(channels, ALIGN)
    row, column, c, has_row, has_column, pixels, top, left = locate(height, width, rows, channels, SIDE, BLOCK_C)
    mask = has_row[:, None, :] & has_column[None, :, :]
    terms = load_patch(x, multiple_of(x_stride, ALIGN), pixels, c, mask)
    if grad is None:
        of_rows = tl.sum(terms, 1)
        of_columns = tl.sum(terms, 0)
    else:
        terms *= load_patch(grad, multiple_of(grad_stride, ALIGN), pixels, c, mask)
        of_rows = tl.sum(terms * load_tile(gates, channels, column, c, has_column)[None, :, :], 1)
        of_columns = tl.sum(terms * load_tile(gates, channels, row, c, has_row)[:, None, :], 0)
    store_tile(partial, channels, left.to(tl.int64) * strips + row, c, has_row, of_rows)
    store_tile(partial, channels, top.to(tl.int64) * strips + column, c, has_column, of_columns)


@triton.jit(do_not_specialize=["height", "width", "rows", "strips"])
def merge_strips_kernel(partial, gates, out, height, width, rows, strips, channels, ALIGN: tl.constexpr, SIDE: tl.constexpr,
                        BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # The means, or with gates a the logits' gradients, a(1 − a) · the sum.
    channels = multiple_of(channels, ALIGN)
    strip = block_range(0, BLOCK_P)
    c = block_range(1, BLOCK_C)
    mask = (strip < strips)[:, None] & (c < channels)[None, :]
    length = tl.where(strip < rows, width, height)[:, None]
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    part = strip
    for begin in range(0, tl.maximum(height, width), SIDE):
        sums += load_tile(partial, channels, part, c, mask & (begin < length))
        part += strips
    if gates is None:
        sums /= length
    else:
        a = load_tile(gates, channels, strip, c, mask)
        sums *= a * (1 - a)
    store_tile(out, channels, strip, c, mask, sums)


@triton.jit(do_not_specialize=["height", "width", "rows"])
def scale_kernel(x, x_stride, ALIGN: tl.constexpr, gates, grad_means, out, height, width, rows, channels, SIDE: tl.constexpr, BLOCK_C: tl.constexpr):
    # x · a_row · a_column. Backward, x is the gradient, and d mean_row / W + d mean_column / H is added.
    channels = multiple_of(channels, ALIGN)
    row, column, c, has_row, has_column, pixels, _, _ = locate(height, width, rows, channels, SIDE, BLOCK_C)
    mask = has_row[:, None, :] & has_column[None, :, :]
    y = load_patch(x, multiple_of(x_stride, ALIGN), pixels, c, mask)
    y *= load_tile(gates, channels, row, c, has_row)[:, None, :] * load_tile(gates, channels, column, c, has_column)[None, :, :]
    if grad_means is not None:
        y += (load_tile(grad_means, channels, row, c, has_row) * (1.0 / width))[:, None, :]
        y += (load_tile(grad_means, channels, column, c, has_column) * (1.0 / height))[None, :, :]
    tl.store(out + pixels * channels + c[None, None, :], y.to(out.dtype.element_ty), mask)
# fmt: on
