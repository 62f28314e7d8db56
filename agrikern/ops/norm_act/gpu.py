"""Binds the kernels of gpu_kernels.py to a shape."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops.norm import NO_EPILOGUE, Epilogue, Parts
from agrikern.ops.norm_act import gpu_kernels as kernels
from agrikern.ops.triton_common import contiguous, epilogue_args, map_args, may_approximate
from agrikern.runtime.maps import MapSpec
from agrikern.runtime.triton_launch import (
    TILE_ELEMENTS,
    VECTOR,
    BoundKernel,
    Tile,
    alignment,
    card_of,
    ceil_div,
    pixels_of,
)

OVERWRITES_GRADIENT = False  # PyTorch's allocator reuses a GPU's memory by itself
WAVES = 4  # of a reduction's programs over the multiprocessors
FEW_PARTS = 512  # what one program reads at a time: 16 bytes a thread
MANY_PARTS = 4096  # the same for a conv's moments, which has a part for each of its tiles


class _Work(NamedTuple):
    """How a map is cut into tiles, and into spans of whole tiles for a reduction."""

    z: MapSpec
    tile: Tile
    parts: Parts

    @classmethod
    def of(cls, z: MapSpec) -> "_Work":
        channels = z.shape[1]
        multiprocessors = card_of(z.device).multiprocessors
        is_small = pixels_of(z) * channels < multiprocessors * TILE_ELEMENTS
        elements = TILE_ELEMENTS // 4 if is_small else TILE_ELEMENTS
        tile = Tile.of(channels, elements)
        if channels <= VECTOR:
            tile = Tile(elements // VECTOR, VECTOR)
        tiles, across = tile.grid(pixels_of(z), channels)
        span = ceil_div(tiles, max(WAVES * multiprocessors // across, 1)) * tile.pixels
        return cls(z, tile, Parts(pixels_of(z), span))

    def over_tiles(self, kernel: Any, **constants: Any) -> BoundKernel:
        tiles, across = self.tile.grid(pixels_of(self.z), self.z.shape[1])
        return self._bind(kernel, (tiles * across,), **constants)

    def over_spans(self, kernel: Any, **constants: Any) -> BoundKernel:
        grid = ceil_div(self.z.shape[1], self.tile.channels), self.parts.total
        return self._bind(kernel, grid, span=self.parts.span, **constants)

    def _bind(self, kernel: Any, grid: tuple[int, ...], **constants: Any) -> BoundKernel:
        return BoundKernel(
            kernel,
            grid,
            self.z.device,
            pixels=pixels_of(self.z),
            channels=self.z.shape[1],
            BLOCK_P=self.tile.pixels,
            BLOCK_C=self.tile.channels,
            **constants,
        )


def _over_channels(kernel: Any, z: MapSpec, parts: Parts, **constants: Any) -> BoundKernel:
    has_many = parts.total >= 4 * FEW_PARTS
    return BoundKernel(
        kernel,
        (z.shape[1],),
        z.device,
        parts=parts.total,
        pixels=pixels_of(z),
        BLOCK=MANY_PARTS if has_many else FEW_PARTS,
        num_warps=16 if has_many else 4,
        **constants,
    )


def _floats(z: MapSpec, *shape: int) -> Callable[..., Tensor]:
    return functools.partial(torch.empty, shape, dtype=torch.float32, device=z.device)


def bind_table(
    z_spec: MapSpec, momentum: float, eps: float, parts: Parts | None
) -> Callable[..., Tensor]:
    """Gives [4, C]: the rows of `bind_statistics`, and an Epilogue's `scale`.

    With `parts`, each call brings z's moments, and z is not read.
    """
    work = _Work.of(z_spec)
    channels = z_spec.shape[1]
    parts = parts or work.parts
    new_moments = _floats(z_spec, 2, channels, parts.total)
    new_table = _floats(z_spec, 4, channels)
    take_moments = work.over_spans(
        kernels.moments_kernel, z_stride=z_spec.stride, ALIGN=alignment(channels, z_spec.stride)
    )
    merge = _over_channels(
        kernels.table_kernel,
        z_spec,
        parts,
        group_pixels=parts.pixels,
        span=parts.span,
        momentum=momentum,
        eps=float(eps),
    )

    def tabulate(
        z: Tensor, mean: Any, var: Any, batches: Any, weight: Any, moments: Tensor | None
    ) -> Tensor:
        if moments is None:
            moments = new_moments()
            take_moments(z, moments)
        table = new_table()
        merge(moments, table, mean, var, batches, contiguous(weight))
        return table

    return tabulate


def bind_statistics(z_spec: MapSpec, momentum: float) -> Callable[..., Tensor]:
    """Gives [3, C]: the mean, and the biased and unbiased variances. Updates any running state."""
    tabulate = bind_table(z_spec, momentum, eps=1.0, parts=None)
    return lambda z, mean, var, batches: tabulate(z, mean, var, batches, None, None)[:3]


def bind_forward(
    z_spec: MapSpec, residual_spec: MapSpec | None, out_spec: MapSpec
) -> Callable[..., Tensor]:
    residual_stride = residual_spec.stride if residual_spec else 0
    approximate = may_approximate(out_spec)
    finish = _Work.of(z_spec).over_tiles(
        kernels.forward_kernel,
        z_stride=z_spec.stride,
        residual_stride=residual_stride,
        out_stride=out_spec.stride,
        ALIGN=alignment(z_spec.shape[1], z_spec.stride, residual_stride, out_spec.stride),
    )

    def forward(z: Tensor, epilogue: Epilogue, residual: Tensor | None, out: Tensor) -> Tensor:
        finish(z, residual, out, epilogue.gate, *epilogue_args(epilogue, approximate).values())
        return out

    return forward


def bind_backward(
    z_spec: MapSpec, from_batch: bool, gated: bool
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Gives the gradient of z, and [2, C] with those of the weight and the bias."""
    work = _Work.of(z_spec)
    channels = z_spec.shape[1]
    approximate = may_approximate(z_spec)
    new_grad_z = z_spec.allocator()
    new_partial = _floats(z_spec, 2, channels, work.parts.total)
    new_rows = _floats(z_spec, 2, channels)
    sum_spans = work.over_spans(kernels.gradient_sums_kernel, GATED=gated)
    merge = _over_channels(kernels.coefficients_kernel, z_spec, work.parts)
    finish = work.over_tiles(kernels.backward_kernel, GATED=gated)

    def backward(grad: Tensor, z: Tensor, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
        maps: Any = *map_args(grad), *map_args(z)
        options = *epilogue_args(epilogue, approximate).values(), alignment(channels, *maps[1::2])
        weight = contiguous(epilogue.weight)
        partial = new_partial()
        # NAM goes on to scale its sums, so they are not rounded yet.
        grads = new_rows() if gated or weight is None else new_rows(dtype=weight.dtype)
        coefficients = new_rows() if from_batch else None
        grad_z = new_grad_z()
        sum_spans(*maps, partial, *options)
        merge(partial, grads, coefficients, contiguous(epilogue.var), weight, float(epilogue.eps))
        finish(*maps, coefficients, grad_z, *options)
        return grad_z, grads

    return backward


def bind_channel_sums(spec: MapSpec) -> Callable[[Tensor, torch.dtype], Tensor]:
    """Gives [C], the sums over all pixels, in a dtype: the gradient of a bias."""
    work = _Work.of(spec)
    channels = spec.shape[1]
    new_partial = _floats(spec, 2, channels, work.parts.total)
    new_rows = _floats(spec, 2, channels)
    sum_spans = work.over_spans(
        kernels.gradient_sums_kernel, z=None, z_stride=0, GATED=False, **epilogue_args(NO_EPILOGUE)
    )
    merge = _over_channels(
        kernels.coefficients_kernel,
        spec,
        work.parts,
        coefficients=None,
        var=None,
        weight=None,
        eps=0.0,
    )

    def channel_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
        stride: Any = map_args(x)[1]
        partial = new_partial()
        rows = new_rows(dtype=dtype)
        sum_spans(x, stride, partial, alignment(channels, stride))
        merge(partial, rows)
        return rows[1]

    return channel_sums
