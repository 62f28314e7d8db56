# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""The 1×1 convs on coordinate attention's strips, in fp32 whatever the weights' dtype."""

import triton
import triton.language as tl

from agrikern.ops.triton_common import block_range, load_tile, load_vector, store_tile
from agrikern.ops.triton_vectors import layer_gradient, sum_rows

BLOCK_P = tl.constexpr(16)  # the least that tl.dot takes, since there are few strips
MERGED = tl.constexpr(64)  # elements of a weight's gradient in one program


# fmt: off
@triton.jit
def conv_tile(x, weight, bias, out, first, end, inputs, outputs, TRANSPOSED: tl.constexpr, SIGMOID: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_O: tl.constexpr):
    """Up to BLOCK_P strips of x·Wᵀ + b, or if TRANSPOSED of x·W."""
    strip = first.to(tl.int64) + tl.arange(0, BLOCK_P)
    o = block_range(1, BLOCK_O)
    sums = tl.zeros((BLOCK_P, BLOCK_O), tl.float32)
    for offset in range(0, inputs, BLOCK_I):
        i = offset + tl.arange(0, BLOCK_I).to(tl.int64)
        values = load_tile(x, inputs, strip, i, (strip < end)[:, None] & (i < inputs)[None, :])
        if TRANSPOSED:
            factors = load_tile(weight, outputs, i, o, (i < inputs)[:, None] & (o < outputs)[None, :])
        else:
            factors = tl.trans(load_tile(weight, inputs, o, i, (o < outputs)[:, None] & (i < inputs)[None, :]))
        sums = tl.dot(values, factors, sums, input_precision="ieee")
    sums += load_vector(bias, o, outputs, 0.0)
    if SIGMOID:
        sums = tl.sigmoid(sums)
    store_tile(out, outputs, strip, o, (strip < end)[:, None] & (o < outputs)[None, :], sums)


@triton.jit(do_not_specialize=["rows", "strips"])
def strip_conv_kernel(x, row_weight, row_bias, column_weight, column_bias, out, rows, strips, inputs, outputs,
                      TRANSPOSED: tl.constexpr, SIGMOID: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_O: tl.constexpr):
    first = tl.program_id(0) * BLOCK_P
    if column_weight is None:  # one conv for all strips
        conv_tile(x, row_weight, row_bias, out, first, strips, inputs, outputs, TRANSPOSED, SIGMOID, BLOCK_I, BLOCK_O)
    elif first < rows:
        conv_tile(x, row_weight, row_bias, out, first, rows, inputs, outputs, TRANSPOSED, SIGMOID, BLOCK_I, BLOCK_O)
    else:
        first += rows - tl.cdiv(rows, BLOCK_P) * BLOCK_P
        conv_tile(x, column_weight, column_bias, out, first, strips, inputs, outputs, TRANSPOSED, SIGMOID, BLOCK_I, BLOCK_O)


@triton.jit(do_not_specialize=["rows", "strips", "channels", "narrow"])
def conv_gradients_kernel(means, hidden, grad_squeezed, grad_logits, partial, rows, strips, channels, narrow, pitch):
    # partial[conv, part] is the weight's and then the bias's gradient, from a share of the strips.
    # The convs are the squeeze, the rows' and the columns'.
    conv = tl.program_id(2)
    out = partial + (conv.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * pitch
    if conv == 0:
        grad = grad_squeezed
        x = means
        outputs = narrow
        inputs = channels
    else:
        grad = grad_logits
        x = hidden
        outputs = channels
        inputs = narrow
    begin = tl.where(conv == 2, rows, 0)
    end = tl.where(conv == 1, rows, strips)
    share = tl.cdiv(end - begin, tl.num_programs(1))
    first = begin + tl.program_id(1) * share
    count = tl.minimum(share, end - first)
    first = first.to(tl.int64)
    layer_gradient(tl.program_id(0), grad + first * outputs, x + first * inputs, out, out + channels * narrow, count, outputs, inputs)


@triton.jit
def merge_gradient(partial, grad_weight, grad_bias, parts, pitch, elements, outputs):
    i = block_range(0, MERGED)
    total = sum_rows(partial, pitch, parts, i, elements + outputs, 16)
    tl.store(grad_weight + i, total.to(grad_weight.dtype.element_ty), i < elements)
    if grad_bias is not None:
        tl.store(grad_bias + (i - elements), total.to(grad_bias.dtype.element_ty), (i >= elements) & (i < elements + outputs))


@triton.jit(do_not_specialize=["parts"])
def merge_gradients_kernel(partial, squeeze, rows, columns, squeeze_bias, rows_bias, columns_bias, parts, channels, narrow, pitch):
    conv = tl.program_id(1)
    mine = partial + conv.to(tl.int64) * parts * pitch
    if conv == 0:
        merge_gradient(mine, squeeze, squeeze_bias, parts, pitch, channels * narrow, narrow)
    elif conv == 1:
        merge_gradient(mine, rows, rows_bias, parts, pitch, channels * narrow, channels)
    else:
        merge_gradient(mine, columns, columns_bias, parts, pitch, channels * narrow, channels)
# fmt: on
