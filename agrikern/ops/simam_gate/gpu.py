# mypy: disable-error-code="no-untyped-def"
"""One launch each way. A program owns a few planes of one image, and finds them in L2 again."""

import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.triton_common import block_range, load_tile, load_vector, map_args, store_tile
from agrikern.runtime.triton_launch import Tile, ceil_div, launch

TILE = Tile(pixels=64, channels=16)  # 16 half-precision channels are one 32-byte sector


# fmt: off
@triton.jit
def plane_tile(offset, area, c, channels, BLOCK_P: tl.constexpr):
    cell = offset + tl.arange(0, BLOCK_P)
    return tl.program_id(0).to(tl.int64) * area + cell, (cell < area)[:, None] & (c < channels)[None, :]


@triton.jit(do_not_specialize=["area"])
def forward_kernel(x, x_stride, regularizer, statistics, out, area, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # Sums are about the first tile's mean, so that a large mean does not cancel the variance.
    c = block_range(1, BLOCK_C)
    p, mask = plane_tile(0, area, c, channels, BLOCK_P)
    pivot = tl.sum(load_tile(x, x_stride, p, c, mask), 0) / tl.minimum(area, BLOCK_P)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in range(0, area, BLOCK_P):
        p, mask = plane_tile(offset, area, c, channels, BLOCK_P)
        d = tl.where(mask, load_tile(x, x_stride, p, c, mask) - pivot[None, :], 0.0)
        sums += d
        squares += d * d
    total = tl.sum(sums, 0)
    spread = tl.sum(squares, 0) - total * total / area
    mean = pivot + total / area
    variance = tl.where(spread < 0, 0.0, spread) / tl.maximum(area - 1, 1) + regularizer
    mine = statistics + tl.program_id(0).to(tl.int64) * 2 * channels + c
    tl.store(mine, mean, c < channels)
    tl.store(mine + channels, variance, c < channels)
    for offset in range(0, area, BLOCK_P):
        p, mask = plane_tile(offset, area, c, channels, BLOCK_P)
        value = load_tile(x, x_stride, p, c, mask)
        d = value - mean[None, :]
        store_tile(out, channels, p, c, mask, value * tl.sigmoid(d * d * (0.25 / variance)[None, :] + 0.5))


@triton.jit
def recompute(grad, grad_stride, x, x_stride, mean, rate, p, c, mask):
    """d, g·s and t·d, where t = g·x·s(1 − s). The last two are zero where masked."""
    value = load_tile(x, x_stride, p, c, mask)
    d = value - mean
    s = tl.sigmoid(d * d * rate + 0.5)
    direct = load_tile(grad, grad_stride, p, c, mask) * s
    return d, direct, direct * value * (1 - s) * d


@triton.jit(do_not_specialize=["area"])
def backward_kernel(grad, grad_stride, x, x_stride, statistics, grad_x, area, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # dx = g·s + (t·d − Σt·d / N) / 2v − d · Σt·d² / (2(N − 1)·v²)
    c = block_range(1, BLOCK_C)
    mine = statistics + tl.program_id(0).to(tl.int64) * 2 * channels
    mean = load_vector(mine, c, channels, 0.0)
    rate = 0.25 / load_vector(mine + channels, c, channels, 1.0)
    first = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    second = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in range(0, area, BLOCK_P):
        p, mask = plane_tile(offset, area, c, channels, BLOCK_P)
        d, _, td = recompute(grad, grad_stride, x, x_stride, mean, rate, p, c, mask)
        first += td
        second += td * d
    level = tl.sum(first, 0)[None, :] / area
    slope = 8 * rate * rate * tl.sum(second, 0)[None, :] / tl.maximum(area - 1, 1)
    for offset in range(0, area, BLOCK_P):
        p, mask = plane_tile(offset, area, c, channels, BLOCK_P)
        d, direct, td = recompute(grad, grad_stride, x, x_stride, mean, rate, p, c, mask)
        store_tile(grad_x, channels, p, c, mask, direct + 2 * rate * (td - level) - d * slope)
# fmt: on


def _run(kernel: triton.JITFunction, x: Tensor, *arguments: object) -> None:
    batch, channels, height, width = x.shape
    launch(
        kernel,
        (batch, ceil_div(channels, TILE.channels)),
        x,
        *arguments,
        height * width,
        channels,
        *TILE,
    )


def forward(x: Tensor, regularizer: float, statistics: Tensor, out: Tensor) -> None:
    _run(forward_kernel, x, *map_args(x), regularizer, statistics, out)


def backward(grad: Tensor, x: Tensor, statistics: Tensor, grad_x: Tensor) -> None:
    _run(backward_kernel, x, *map_args(grad), *map_args(x), statistics, grad_x)
