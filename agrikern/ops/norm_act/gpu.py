# mypy: disable-error-code="no-untyped-def"
"""Each reduction is two launches: partial sums over spans of pixels, then a sum in fixed order."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.norm import Epilogue
from agrikern.ops.triton_common import (
    activation_gradient,
    block_range,
    epilogue_args,
    finish_tile,
    gate_tile,
    load_norm,
    load_tile,
    load_vector,
    map_args,
    store_tile,
)
from agrikern.runtime.maps import MapSpec
from agrikern.runtime.triton_launch import TARGET_BLOCKS, BoundKernel, Tile, ceil_div

MAX_SPANS = TARGET_BLOCKS
MERGE = Tile(pixels=MAX_SPANS, channels=8)


# fmt: off
@triton.jit(do_not_specialize=["pixels", "span"])
def span_statistics_kernel(z, z_stride, partial, pixels, span, channels,
                           BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # partial[span] = (mean, Σ(z − mean)²). Sums are about the first tile's mean, so that a large
    # mean does not cancel the variance.
    begin = tl.program_id(0).to(tl.int64) * span
    count = tl.minimum(span, pixels - begin)
    rows, c = tl.arange(0, BLOCK_P), block_range(1, BLOCK_C)
    first = load_tile(z, z_stride, begin + rows, c, (rows < count)[:, None] & (c < channels)[None, :])
    pivot = tl.sum(first, 0) / tl.minimum(count, BLOCK_P)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in range(0, count, BLOCK_P):
        mask = (offset + rows < count)[:, None] & (c < channels)[None, :]
        d = tl.where(mask, load_tile(z, z_stride, begin + offset + rows, c, mask) - pivot[None, :], 0.0)
        sums += d
        squares += d * d
    total = tl.sum(sums, 0)
    out = partial + tl.program_id(0) * 2 * channels + c
    tl.store(out, pivot + total / count, c < channels)
    tl.store(out + channels, tl.sum(squares, 0) - total * total / count, c < channels)


@triton.jit
def move_towards(running, value, momentum, mask):
    old = tl.load(running, mask, other=0.0).to(tl.float32)
    tl.store(running, (old + momentum * (value - old)).to(running.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["pixels", "span"])
def merge_statistics_kernel(partial, out, running_mean, running_var, batches, momentum, pixels, span, channels,
                            BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # Σ(z − mean)² = Σ_spans [squares + count · (span's mean − mean)²]
    s, c = tl.arange(0, BLOCK_P), block_range(0, BLOCK_C)
    counts = tl.maximum(tl.minimum(pixels - s.to(tl.int64) * span, span), 0).to(tl.float32)[:, None]
    mask = (counts > 0) & (c < channels)[None, :]
    origin = tl.load(partial + c, c < channels, other=0.0)
    offsets = load_tile(partial, 2 * channels, s, c, mask) - origin[None, :]
    offset = tl.sum(counts * offsets, 0) / pixels
    spread = offsets - offset[None, :]
    squares = tl.sum(load_tile(partial + channels, 2 * channels, s, c, mask) + counts * spread * spread, 0)
    squares = tl.where(squares < 0, 0.0, squares)
    tl.store(out + c, origin + offset, c < channels)
    tl.store(out + channels + c, squares / pixels, c < channels)
    tl.store(out + 2 * channels + c, squares / (pixels - 1), c < channels)
    if running_mean is not None:
        move_towards(running_mean + c, origin + offset, momentum, c < channels)
        move_towards(running_var + c, squares / (pixels - 1), momentum, c < channels)
        if tl.program_id(0) == 0:
            tl.store(batches, tl.load(batches) + 1)


@triton.jit(do_not_specialize=["pixels"])
def forward_kernel(z, z_stride, residual, residual_stride, out, out_stride, pixels, channels, gate,
                   mean, var, weight, bias, eps, slope,
                   ACT: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    p, c = block_range(0, BLOCK_P), block_range(1, BLOCK_C)
    mask = (p < pixels)[:, None] & (c < channels)[None, :]
    norm = load_norm(mean, var, weight, bias, eps, c, channels)
    y = finish_tile(load_tile(z, z_stride, p, c, mask), norm, slope, ACT, residual, residual_stride, p, c, mask)
    store_tile(out, out_stride, p, c, mask, gate_tile(y, gate, c, channels))


@triton.jit
def recompute(grad, grad_stride, z, z_stride, norm, slope, ACT: tl.constexpr, GATED: tl.constexpr, p, c, mask):
    """g = grad · act′(u), which is zero where masked; ẑ; and what reaches z past NAM's gate σ(u)."""
    center, rstd, gain, shift = norm
    value, g = load_tile(z, z_stride, p, c, mask), load_tile(grad, grad_stride, p, c, mask)
    u = (value - center) * (rstd * gain) + shift
    if GATED:
        direct = g * tl.sigmoid(u)
        g = direct * value * (1 - tl.sigmoid(u))
    else:
        direct = 0.0
        g = activation_gradient(u, g, slope, ACT)
    return g, (value - center) * rstd, direct


@triton.jit(do_not_specialize=["pixels", "span"])
def span_gradients_kernel(grad, grad_stride, z, z_stride, partial, pixels, span, channels,
                          mean, var, weight, bias, eps, slope,
                          ACT: tl.constexpr, GATED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # partial[span] = (Σg·ẑ, Σg)
    begin = tl.program_id(0).to(tl.int64) * span
    count = tl.minimum(span, pixels - begin)
    rows, c = tl.arange(0, BLOCK_P), block_range(1, BLOCK_C)
    norm = load_norm(mean, var, weight, bias, eps, c, channels)
    moments = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in range(0, count, BLOCK_P):
        mask = (offset + rows < count)[:, None] & (c < channels)[None, :]
        g, normal, _ = recompute(grad, grad_stride, z, z_stride, norm, slope, ACT, GATED, begin + offset + rows, c, mask)
        moments += g * normal
        sums += g
    out = partial + tl.program_id(0) * 2 * channels + c
    tl.store(out, tl.sum(moments, 0), c < channels)
    tl.store(out + channels, tl.sum(sums, 0), c < channels)


@triton.jit(do_not_specialize=["pixels"])
def backward_kernel(grad, grad_stride, z, z_stride, sums, grad_z, pixels, channels,
                    mean, var, weight, bias, eps, slope,
                    ACT: tl.constexpr, GATED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # dz = γ·rstd·(g − mean(g) − ẑ·mean(g·ẑ)). `sums` is None with running statistics.
    p, c = block_range(0, BLOCK_P), block_range(1, BLOCK_C)
    mask = (p < pixels)[:, None] & (c < channels)[None, :]
    norm = load_norm(mean, var, weight, bias, eps, c, channels)
    g, normal, direct = recompute(grad, grad_stride, z, z_stride, norm, slope, ACT, GATED, p, c, mask)
    if sums is not None:
        g -= load_vector(sums + channels, c, channels, 0.0) / pixels
        g -= normal * (load_vector(sums, c, channels, 0.0) / pixels)
    _, rstd, gain, _ = norm
    store_tile(grad_z, channels, p, c, mask, g * (rstd * gain) + direct)
# fmt: on


class _Work(NamedTuple):
    """How a map is cut into tiles, and into spans of whole tiles for a reduction."""

    sizes: dict[str, int]  # the arguments that every kernel here takes
    grid: tuple[int, int]
    span: int
    span_grid: tuple[int, int]
    new_partial: Callable[[], Tensor]

    @classmethod
    def of(cls, z: MapSpec) -> "_Work":
        batch, channels, height, width = z.shape
        pixels = batch * height * width
        tile = Tile.filling(torch.Size(z.shape))
        grid = tile.grid(pixels, channels)
        span = ceil_div(grid[0], max(MAX_SPANS // grid[1], 1)) * tile.pixels
        spans = ceil_div(pixels, span)
        sizes = {
            "pixels": pixels,
            "channels": channels,
            "BLOCK_P": tile.pixels,
            "BLOCK_C": tile.channels,
        }
        return cls(sizes, grid, span, (spans, grid[1]), _floats(z, spans, 2, channels))


def _floats(z: MapSpec, *shape: int) -> Callable[[], Tensor]:
    return functools.partial(torch.empty, shape, dtype=torch.float32, device=z.device)


def bind_statistics(z_spec: MapSpec, momentum: float) -> Callable[..., Tensor]:
    work = _Work.of(z_spec)
    channels = z_spec.shape[1]
    new_statistics = _floats(z_spec, 3, channels)
    sum_spans = BoundKernel(
        span_statistics_kernel,
        work.span_grid,
        z_spec.device,
        z_stride=z_spec.stride,
        span=work.span,
        **work.sizes,
    )
    merge_sizes = work.sizes | {"BLOCK_P": MERGE.pixels, "BLOCK_C": MERGE.channels}
    merge_grid = (ceil_div(channels, MERGE.channels),)
    merge = BoundKernel(
        merge_statistics_kernel,
        merge_grid,
        z_spec.device,
        momentum=momentum,
        span=work.span,
        **merge_sizes,
    )

    def statistics(
        z: Tensor, mean: Tensor | None, var: Tensor | None, batches: Tensor | None
    ) -> Tensor:
        partial = work.new_partial()
        out = new_statistics()
        sum_spans(z, partial)
        merge(partial, out, mean, var, batches)
        return out

    return statistics


def bind_forward(
    z_spec: MapSpec, residual_spec: MapSpec | None, out_spec: MapSpec
) -> Callable[..., Tensor]:
    work = _Work.of(z_spec)
    finish = BoundKernel(
        forward_kernel,
        work.grid,
        z_spec.device,
        z_stride=z_spec.stride,
        residual_stride=residual_spec.stride if residual_spec else 0,
        out_stride=out_spec.stride,
        **work.sizes,
    )

    def forward(z: Tensor, epilogue: Epilogue, residual: Tensor | None, out: Tensor) -> Tensor:
        finish(z, residual, out, epilogue.gate, *epilogue_args(epilogue).values())
        return out

    return forward


def bind_backward(
    z_spec: MapSpec, from_batch: bool, gated: bool
) -> Callable[..., tuple[Tensor, Tensor]]:
    work = _Work.of(z_spec)
    new_grad_z = z_spec.allocator()
    sum_spans = BoundKernel(
        span_gradients_kernel,
        work.span_grid,
        z_spec.device,
        span=work.span,
        GATED=gated,
        **work.sizes,
    )
    finish = BoundKernel(backward_kernel, work.grid, z_spec.device, GATED=gated, **work.sizes)

    def backward(grad: Tensor, z: Tensor, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
        maps = *map_args(grad), *map_args(z)
        options = epilogue_args(epilogue).values()
        partial = work.new_partial()
        grad_z = new_grad_z()
        sum_spans(*maps, partial, *options)
        sums = partial.sum(0)
        finish(*maps, sums if from_batch else None, grad_z, *options)
        return grad_z, sums

    return backward
