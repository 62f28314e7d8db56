# mypy: disable-error-code="no-untyped-def"
"""Flash attention along one line of pixels. The rows go first; a second launch carries each softmax
on down the columns, leaving out the pixel itself."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.triton_common import block_range, load_tile, map_args, store_tile
from agrikern.runtime.maps import new_map
from agrikern.runtime.triton_launch import Tile, ceil_div, is_ampere_or_newer, launch, power_of_two

MAX_DEPTH = 128  # one tile holds a pixel's whole query
BLOCK = 32  # P5 at 640² is one tile, and P4 two
BLOCK_C = 64


# fmt: off
@triton.jit
def locate(height, width, COLUMN: tl.constexpr, BLOCK: tl.constexpr):
    """This program's line, as its first pixel, step and length, and its own positions along it."""
    length = height if COLUMN else width
    blocks = tl.cdiv(length, BLOCK)
    line = (tl.program_id(0) // blocks).to(tl.int64)
    first = line // width * height * width + line % width if COLUMN else line * width
    return first, width if COLUMN else 1, length, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load_line(x, stride, p, exists, c, channels):
    """[positions, channels] in the map's own dtype, for the tensor cores."""
    return tl.load(x + p[:, None] * stride + c[None, :], exists[:, None] & (c < channels)[None, :], other=0.0)


@triton.jit
def masked_logits(queries, keys, i, j, length, COLUMN: tl.constexpr, PRECISION: tl.constexpr):
    counts = (j < length)[None, :] & (i[:, None] != j[None, :]) if COLUMN else (j < length)[None, :]
    return tl.where(counts, tl.dot(queries, tl.trans(keys), input_precision=PRECISION), -float("inf"))


@triton.jit(do_not_specialize=["height", "width"])
def forward_kernel(q, q_stride, k, k_stride, v, v_stride, residual, residual_stride, gamma,
                   attended, of_rows, softmaxes, out, height, width, depth, channels,
                   KEEP: tl.constexpr, COLUMN: tl.constexpr, PRECISION: tl.constexpr,
                   BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_C: tl.constexpr):
    first, step, length, i = locate(height, width, COLUMN, BLOCK)
    p, d, c = first + i.to(tl.int64) * step, tl.arange(0, BLOCK_D), block_range(1, BLOCK_C)
    mask = (i < length)[:, None] & (c < channels)[None, :]
    queries = load_line(q, q_stride, p, i < length, d, depth)
    if COLUMN:
        top, total = tl.load(of_rows + 2 * p, i < length, other=0.0), tl.load(of_rows + 2 * p + 1, i < length, other=1.0)
        o = load_tile(attended, channels, p, c, mask) * total[:, None]
    else:
        top, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
        o = tl.zeros((BLOCK, BLOCK_C), tl.float32)
    for offset in range(0, length, BLOCK):
        j = offset + tl.arange(0, BLOCK)
        others = first + j.to(tl.int64) * step
        logits = masked_logits(queries, load_line(k, k_stride, others, j < length, d, depth), i, j, length, COLUMN, PRECISION)
        higher = tl.maximum(top, tl.max(logits, 1))
        weights, carry = tl.exp(logits - higher[:, None]), tl.exp(top - higher)
        values = load_line(v, v_stride, others, j < length, c, channels)
        o = tl.dot(weights.to(values.dtype), values, o * carry[:, None], input_precision=PRECISION)
        top, total = higher, total * carry + tl.sum(weights, 1)
    o /= total[:, None]
    if tl.program_id(1) == 0:
        state = (softmaxes if COLUMN else of_rows) + 2 * p
        tl.store(state, top, i < length)
        tl.store(state + 1, total, i < length)
    if KEEP or not COLUMN:
        store_tile(attended, channels, p, c, mask, o)
    if COLUMN:
        if gamma is not None:
            o *= tl.load(gamma).to(tl.float32)
        if residual is not None:
            o += load_tile(residual, residual_stride, p, c, mask)
        store_tile(out, channels, p, c, mask, o)


@triton.jit(do_not_specialize=["pixels"])
def delta_kernel(grad, grad_stride, attended, deltas, pixels, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    p = block_range(0, BLOCK_P)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in range(0, channels, BLOCK_C):
        c = offset + tl.arange(0, BLOCK_C)
        mask = (p < pixels)[:, None] & (c < channels)[None, :]
        sums += load_tile(grad, grad_stride, p, c, mask) * load_tile(attended, channels, p, c, mask)
    tl.store(deltas + p, tl.sum(sums, 1), p < pixels)


@triton.jit(do_not_specialize=["height", "width"])
def backward_kernel(grad, grad_stride, q, q_stride, k, k_stride, v, v_stride, gamma, softmaxes, deltas,
                    out, out_stride, height, width, depth, channels,
                    OF: tl.constexpr, COLUMN: tl.constexpr, PRECISION: tl.constexpr,
                    BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_C: tl.constexpr):
    # dS = P ⊙ (g·vᵀ − δ). A program owns some positions of dq = γ·dS·k, dk = γ·dSᵀ·q or dv = γ·Pᵀ·g,
    # and loops over the other positions, so nothing is added from two places.
    first, step, length, own = locate(height, width, COLUMN, BLOCK)
    d = tl.arange(0, BLOCK_D)
    c = block_range(1, BLOCK_C) if OF == "v" else d
    total = tl.zeros((BLOCK, BLOCK_C if OF == "v" else BLOCK_D), tl.float32)
    for offset in range(0, length, BLOCK):
        other = offset + tl.arange(0, BLOCK)
        i = own if OF == "q" else other
        j = other if OF == "q" else own
        at_i, at_j = first + i.to(tl.int64) * step, first + j.to(tl.int64) * step
        queries, keys = load_line(q, q_stride, at_i, i < length, d, depth), load_line(k, k_stride, at_j, j < length, d, depth)
        top = tl.load(softmaxes + 2 * at_i, i < length, other=float("inf"))
        share = 1 / tl.load(softmaxes + 2 * at_i + 1, i < length, other=1.0)
        weights = tl.exp(masked_logits(queries, keys, i, j, length, COLUMN, PRECISION) - top[:, None]) * share[:, None]
        if OF == "v":
            upstream = load_line(grad, grad_stride, at_i, i < length, c, channels).to(keys.dtype)
            total = tl.dot(tl.trans(weights.to(keys.dtype)), upstream, total, input_precision=PRECISION)
        else:
            products = tl.zeros((BLOCK, BLOCK), tl.float32)
            for start in range(0, channels, BLOCK_C):
                part = start + tl.arange(0, BLOCK_C)
                upstream = load_line(grad, grad_stride, at_i, i < length, part, channels).to(keys.dtype)
                values = load_line(v, v_stride, at_j, j < length, part, channels)
                products = tl.dot(upstream, tl.trans(values), products, input_precision=PRECISION)
            ds = (weights * (products - tl.load(deltas + at_i, i < length, other=0.0)[:, None])).to(keys.dtype)
            if OF == "q":
                total = tl.dot(ds, keys, total, input_precision=PRECISION)
            else:
                total = tl.dot(tl.trans(ds), queries, total, input_precision=PRECISION)
    if gamma is not None:
        total *= tl.load(gamma).to(tl.float32)
    p = first + own.to(tl.int64) * step
    mask = (own < length)[:, None] & (c < (channels if OF == "v" else depth))[None, :]
    if COLUMN:
        total += load_tile(out, out_stride, p, c, mask)
    store_tile(out, out_stride, p, c, mask, total)
# fmt: on


def refusal(x: Tensor, depth: int) -> str | None:
    if depth > MAX_DEPTH:
        return f"queries of over {MAX_DEPTH} channels"
    return None if is_ampere_or_newer(x.device) else "tl.dot needs compute capability 8.0"


def _along_lines(kernel: Any, q: Tensor, v: Tensor, across: int, *arguments: Any) -> None:
    """Launches a kernel over the rows, then over the columns."""
    batch, depth, height, width = q.shape
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    options = {"PRECISION": "tf32" if tf32 else "ieee", "BLOCK": BLOCK, "BLOCK_C": BLOCK_C}
    options |= {"BLOCK_D": max(power_of_two(depth), 16), "num_stages": 1}
    options["maxnreg"] = 255  # left to itself, ptxas spills a few bytes to fit more blocks
    *tensors, choice = arguments
    for column, (lines, length) in enumerate(((height, width), (width, height))):
        grid = batch * lines * ceil_div(length, BLOCK), across
        launch(
            kernel,
            grid,
            q,
            *tensors,
            height,
            width,
            depth,
            v.shape[1],
            choice,
            bool(column),
            **options,
        )


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gamma: Tensor | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    of_rows, softmaxes = (
        v.new_empty((len(v), *v.shape[2:], 2), dtype=torch.float32) for _ in range(2)
    )
    attended, out = new_map(softmaxes, v.shape), new_map(v.new_empty(0, dtype=dtype), v.shape)
    inputs = *map_args(q), *map_args(k), *map_args(v), *map_args(residual), gamma
    across = ceil_div(v.shape[1], BLOCK_C)
    _along_lines(forward_kernel, q, v, across, *inputs, attended, of_rows, softmaxes, out, keep)
    return out, attended, softmaxes


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gamma: Tensor | None,
    attended: Tensor,
    softmaxes: Tensor,
    *grads: Tensor,
) -> Tensor:
    deltas, tile, channels = (
        softmaxes.new_empty(softmaxes.shape[:3]),
        Tile.of(v.shape[1]),
        v.shape[1],
    )
    grid = tile.grid(deltas.numel(), channels)[:1]
    launch(
        delta_kernel, grid, q, *map_args(grad), attended, deltas, deltas.numel(), channels, *tile
    )
    inputs = *map_args(grad), *map_args(q), *map_args(k), *map_args(v), gamma, softmaxes, deltas
    for name, out in zip("qkv", grads, strict=True):
        across = ceil_div(channels, BLOCK_C) if name == "v" else 1
        _along_lines(backward_kernel, q, v, across, *inputs, *map_args(out), name)
    return deltas
