"""The gradients of a 1×1 conv on a GPU."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops.conv import gpu_kernels as kernels
from agrikern.ops.conv.gemm import ONE_PIXEL, BoundProduct, Product, bind_weight_gradient, is_wide
from agrikern.ops.conv.tiles import Precision
from agrikern.runtime.maps import MapSpec, pixel_stride
from agrikern.runtime.triton_launch import VECTOR, BoundKernel, Tile, alignment, ceil_div, pixels_of


def padded(spec: MapSpec) -> MapSpec:
    """Dense, with its channels rounded up to whole vectors."""
    batch, channels, height, width = spec.shape
    return spec.dense((batch, ceil_div(channels, VECTOR) * VECTOR, height, width))


def bind_padding(spec: MapSpec) -> Callable[[Tensor], Tensor]:
    """Copies a map of any layout into a `padded` one, whose further channels are zero."""
    out_spec = padded(spec)
    batch, channels, height, width = out_spec.shape
    new_output = out_spec.allocator()
    tile = Tile.of(channels)
    blocks, across = tile.grid(height * width, channels)
    copy = BoundKernel(
        kernels.pad_channels_kernel,
        (batch * blocks, across),
        spec.device,
        area=height * width,
        channels=spec.shape[1],
        padded=channels,
        ALIGN=VECTOR,
        BLOCK_P=tile.pixels,
        BLOCK_C=tile.channels,
    )

    def pad(x: Tensor) -> Tensor:
        planes = x.flatten(2)
        out = new_output()
        copy(planes, out, *planes.stride())
        return out

    return pad


class _Run(NamedTuple):
    """Neighbouring sources of one size, whose gradients are slices of one product."""

    first: int
    widths: list[int]
    columns: slice
    is_upsampled: bool
    multiply: BoundProduct
    new_output: Callable[[], Tensor]


class _Gradients:
    """For one set of strides, and of gradients wanted."""

    def __init__(
        self,
        sources: Sequence[tuple[MapSpec, bool]],
        grad: MapSpec,
        rows: int,
        needs_grad_maps: Sequence[bool],
        precision: Precision,
    ) -> None:
        # A 1×1 conv commutes with upsampling, so an upsampled source sees a coarse gradient.
        batch, channels, height, width = grad.shape
        coarse = grad.dense((batch, channels, height // 2, width // 2))
        self._upsampled = [upsample for _, upsample in sources]
        self._new_coarse = coarse.allocator()
        tile = Tile.of(channels)
        self._sum_squares = BoundKernel(
            kernels.sum_squares_kernel,
            tile.grid(pixels_of(coarse), channels),
            grad.device,
            grad_stride=grad.stride,
            channels=channels,
            pixels=pixels_of(coarse),
            width=width // 2,
            ALIGN=alignment(channels, grad.stride),
            WIDE=is_wide(grad),
            BLOCK_P=tile.pixels,
            BLOCK_C=tile.channels,
        )
        pairs = [(coarse if upsample else grad, x) for x, upsample in sources]
        self._weight_gradient = bind_weight_gradient(pairs, ONE_PIXEL, rows, precision)

        widths = [x.shape[1] for x, _ in sources]
        kinds = list(zip(self._upsampled, needs_grad_maps, strict=True))
        self._runs = []
        for (upsample, needed), members in groupby(range(len(sources)), kinds.__getitem__):
            if not needed:
                continue
            first, *others = members
            own = widths[first : first + 1 + len(others)]
            start = sum(widths[:first])
            read = pairs[first][0]
            out = read.dense((batch, sum(own), *read.shape[2:]))
            product = Product([(read, False)], out, (rows, sum(widths)), is_transposed=True)
            multiply = BoundProduct(product, precision)
            columns = slice(start, start + sum(own))
            self._runs.append(_Run(first, own, columns, upsample, multiply, out.allocator()))

    def __call__(
        self, grad: Tensor, maps: Sequence[Tensor], weight: Tensor, needs_grad_weight: bool
    ) -> tuple[Sequence[Tensor | None], Tensor | None]:
        coarse = grad
        if any(self._upsampled):
            coarse = self._new_coarse()
            self._sum_squares(grad, coarse)
        weight = weight.contiguous()
        grad_maps: list[Tensor | None] = [None] * len(maps)
        for first, widths, columns, is_upsampled, multiply, new_output in self._runs:
            out = multiply([coarse if is_upsampled else grad], weight[:, columns], new_output())
            parts = out.split_with_sizes(widths, 1) if len(widths) > 1 else [out]
            grad_maps[first : first + len(widths)] = parts
        if not needs_grad_weight:
            return grad_maps, None
        grads = [coarse if upsample else grad for upsample in self._upsampled]
        pairs = list(zip(grads, maps, strict=True))
        return grad_maps, self._weight_gradient(pairs, torch.empty_like(weight))


def bind_backward(sources: Sequence[tuple[MapSpec, bool]], z: MapSpec) -> Callable[..., Any]:
    """A BoundConv's `backward`. The gradient may be `padded`.

    Autograd settles the strides of the gradient and of saved maps, so the kernels are bound at the
    first call that has them.
    """
    precision = Precision.of(z)
    bound: dict[Any, _Gradients] = {}

    def spec_of(x: Tensor, stride: Any) -> MapSpec:
        return z._replace(shape=tuple(x.shape), stride=stride)

    def backward(
        grad: Tensor,
        maps: Sequence[Tensor],
        weight: Tensor,
        needs_grad_maps: Sequence[bool],
        needs_grad_weight: bool,
        direct: None,
        spent: Sequence[bool],
    ) -> tuple[Sequence[Tensor | None], Tensor | None]:
        strides = tuple(map(pixel_stride, (grad, *maps)))
        key = grad.shape[1], strides, tuple(needs_grad_maps)
        if key not in bound:
            grad_spec, *specs = map(spec_of, (grad, *maps), strides)
            read = [(x, upsample) for x, (_, upsample) in zip(specs, sources, strict=True)]
            bound[key] = _Gradients(read, grad_spec, len(weight), needs_grad_maps, precision)
        return bound[key](grad, maps, weight, needs_grad_weight)

    return backward
