# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""The small fp32 arithmetic between a block's passes over its maps, which would otherwise be
PyTorch launches: merging partial sums, and the gradients of a layer on pooled vectors."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.triton_common import load_tile, store_tile
from agrikern.runtime.triton_launch import ceil_div

LOADS = tl.constexpr(4)  # tiles that a loop over pixels keeps in flight
SUM_BLOCK = tl.constexpr(2048)
LAYER_BLOCK = tl.constexpr(32)  # the side of a program's tile of a layer's weight gradient


def floats(device: torch.device, *shape: int) -> Callable[[], Tensor]:
    """Makes uninitialised fp32 tensors."""
    return partial(torch.empty, shape, dtype=torch.float32, device=device)


def gradient_for(parameter: Tensor | None) -> Tensor | None:
    """Uninitialised and contiguous, in the parameter's dtype, so that autograd casts nothing."""
    if parameter is None:
        return None
    layout = torch.preserve_format if parameter.is_contiguous() else torch.contiguous_format
    return torch.empty_like(parameter, memory_format=layout)


def layer_tiles(outputs: int, inputs: int) -> int:
    """How many programs `layer_gradient` takes."""
    return ceil_div(outputs, LAYER_BLOCK.value) * ceil_div(inputs, LAYER_BLOCK.value)


# fmt: off
@triton.jit
def load_row(vector, c, channels):
    """[channels] in fp32, or zeros for None."""
    if vector is None:
        value = tl.zeros(c.shape, tl.float32)
    else:
        value = tl.load(vector + c, c < channels, other=0.0).to(tl.float32)
    return value


@triton.jit
def sum_rows(matrix, stride, rows, c, channels, ROWS: tl.constexpr):
    """[channels]: the sum of a matrix's rows."""
    r = tl.arange(0, ROWS).to(tl.int64)
    sums = tl.zeros((ROWS, c.shape[0]), tl.float32)
    for offset in range(0, rows, ROWS):
        sums += load_tile(matrix, stride, offset + r, c, (offset + r < rows)[:, None] & (c < channels)[None, :])
    return tl.sum(sums, 0)


@triton.jit
def sum_all(values, count):
    sums = tl.zeros((SUM_BLOCK,), tl.float32)
    for offset in range(0, count, SUM_BLOCK):
        sums += load_row(values, offset + tl.arange(0, SUM_BLOCK), count)
    return tl.sum(sums, 0)


@triton.jit
def layer_gradient(tile, grad_y, x, grad_weight, grad_bias, rows, outputs, inputs):
    """One tile of dW = dyᵀ·x and db = Σ dy, for y = x·Wᵀ + b with x of shape [rows, inputs]."""
    across = tl.cdiv(inputs, LAYER_BLOCK)
    o = (tile // across).to(tl.int64) * LAYER_BLOCK + tl.arange(0, LAYER_BLOCK)
    i = tile % across * LAYER_BLOCK + tl.arange(0, LAYER_BLOCK)
    products = tl.zeros((LAYER_BLOCK, LAYER_BLOCK), tl.float32)
    sums = tl.zeros((16, LAYER_BLOCK), tl.float32)
    for offset in range(0, rows, 16):
        r = offset + tl.arange(0, 16).to(tl.int64)
        dy = load_tile(grad_y, outputs, r, o, (r < rows)[:, None] & (o < outputs)[None, :])
        given = load_tile(x, inputs, r, i, (r < rows)[:, None] & (i < inputs)[None, :])
        products = tl.dot(tl.trans(dy), given, products, input_precision="ieee")
        sums += dy
    store_tile(grad_weight, inputs, o, i, (o < outputs)[:, None] & (i < inputs)[None, :], products)
    if grad_bias is not None:
        tl.store(grad_bias + o, tl.sum(sums, 0).to(grad_bias.dtype.element_ty), (o < outputs) & (tile % across == 0))
# fmt: on
