"""Binds the kernels of kernels.py to one shape."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops.bifpn import MAX_SOURCES, Weighting, kernels
from agrikern.ops.bifpn.reference import NORMALIZATIONS
from agrikern.ops.triton_vectors import floats, gradient_for
from agrikern.runtime.maps import MapSpec, pixel_stride
from agrikern.runtime.triton_launch import BoundKernel, Tile, alignment


class Shares(NamedTuple):
    size: int
    normalization: str
    eps: float

    @property
    def constants(self) -> dict[str, Any]:
        return {"NORMALIZATION": NORMALIZATIONS.index(self.normalization), "eps": float(self.eps)}


class _SharesGradient:
    """Of the raw weights, from what each program of a grid finds for the normalised ones."""

    def __init__(self, shares: Shares, grid: tuple[int, ...], device: torch.device) -> None:
        self.new_partial = floats(device, prod(grid), MAX_SOURCES)
        self._kernel = BoundKernel(
            kernels.shares_gradient_kernel,
            (1,),
            device,
            programs=prod(grid),
            COUNT=shares.size,
            **shares.constants,
        )

    def __call__(self, partial: Tensor, weights: Tensor) -> Tensor:
        grad = torch.empty_like(weights)
        self._kernel(partial, weights, grad)
        return grad


class BoundSum:
    def __init__(
        self, sources: Sequence[tuple[MapSpec, bool]], out: MapSpec, weighting: Weighting
    ) -> None:
        batch, channels, height, width = out.shape
        pixels = batch * height * width
        strides = tuple(spec.stride for spec, _ in sources)
        upsampled = sum(upsample << i for i, (_, upsample) in enumerate(sources))
        shares = Shares(len(sources), weighting.normalization, weighting.eps)
        common = {
            "strides": strides,
            "width": width,
            "channels": channels,
            "ACT": weighting.activation.code,
            "slope": float(weighting.activation.slope),
            "UPSAMPLED": upsampled,
            **shares.constants,
        }
        self._align = alignment(channels, *strides)
        self._new_out = out.allocator()
        self._new_grads = [spec.allocator() for spec, _ in sources]
        tile = Tile.filling(torch.Size(out.shape))
        self._forward = BoundKernel(
            kernels.forward_kernel,
            tile.grid(pixels, channels),
            out.device,
            pixels=pixels,
            ALIGN=self._align,
            BLOCK_P=tile.pixels,
            BLOCK_C=tile.channels,
            **common,
        )
        cells = pixels // 4 if upsampled else pixels
        tile = Tile.of(channels, elements=1024)
        grid = tile.grid(cells, channels)
        self._backward = BoundKernel(
            kernels.backward_kernel,
            grid,
            out.device,
            cells=cells,
            BLOCK_P=tile.pixels,
            BLOCK_C=tile.channels,
            **common,
        )
        self._shares_gradient = _SharesGradient(shares, grid, out.device)

    def forward(self, maps: Sequence[Tensor], weights: Tensor) -> Tensor:
        out = self._new_out()
        self._forward(tuple(maps), weights.contiguous(), out)
        return out

    def backward(self, grad: Tensor, maps: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
        stride: Any = pixel_stride(grad)
        weights = weights.contiguous()
        grads = tuple(new() for new in self._new_grads)
        partial = self._shares_gradient.new_partial()
        align = alignment(self._align, stride)
        self._backward(grad, stride, align, tuple(maps), weights, grads, partial)
        return [self._shares_gradient(partial, weights), *grads]


class BoundScaledFilter:
    def __init__(
        self,
        filter_: Tensor,
        dtype: torch.dtype,
        widths: Sequence[int],
        places: Sequence[int | None],
        shares: Shares,
    ) -> None:
        rows, columns = filter_.shape[:2]
        device = filter_.device
        tile = Tile.of(columns)
        grid = tile.grid(rows, columns)
        constants = {
            "rows": rows,
            "columns": columns,
            "starts": tuple(accumulate(widths[:-1], initial=0)),
            "places": tuple(-1 if place is None else place for place in places),
            "COUNT": shares.size,
            "ALIGN": alignment(columns),
            "BLOCK_P": tile.pixels,
            "BLOCK_C": tile.channels,
            **shares.constants,
        }
        self._dtype = dtype
        self._forward = BoundKernel(kernels.scale_filter_kernel, grid, device, **constants)
        self._backward = BoundKernel(
            kernels.scale_filter_backward_kernel, grid, device, **constants
        )
        self._shares_gradient = _SharesGradient(shares, grid, device)

    def forward(self, filter_: Tensor, weights: Tensor) -> Tensor:
        out = filter_.new_empty(filter_.shape, dtype=self._dtype)
        self._forward(filter_.contiguous(), weights.contiguous(), out)
        return out

    def backward(self, grad: Tensor, filter_: Tensor, weights: Tensor) -> tuple[Any, Tensor]:
        """Of the filter and the weights."""
        weights = weights.contiguous()
        grad_filter = gradient_for(filter_)
        partial = self._shares_gradient.new_partial()
        self._backward(grad.contiguous(), filter_.contiguous(), weights, grad_filter, partial)
        return grad_filter, self._shares_gradient(partial, weights)
