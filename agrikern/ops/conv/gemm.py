"""Binds the implicit GEMM and its gradients to shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops.conv import gpu_kernels as kernels
from agrikern.ops.conv.arguments import POINTWISE, Geometry, Pair
from agrikern.ops.conv.tiles import Precision, conv_tile, weight_gradient_tile
from agrikern.ops.norm import NO_EPILOGUE, Epilogue, Parts
from agrikern.ops.triton_common import epilogue_args, may_approximate
from agrikern.runtime.maps import MapSpec
from agrikern.runtime.triton_launch import (
    TILE_ELEMENTS,
    BoundKernel,
    alignment,
    card_of,
    ceil_div,
    pixels_of,
    power_of_two,
)

# What 32-bit offsets may reach, with room for a last tile that passes the end of its map.
MAX_NARROW_ELEMENTS = 2**31 - 2**24
LARGE_FILTER = 16384  # elements, from which the columns alone give a sum enough programs


class Window(NamedTuple):
    """The input pixels that one output pixel reads."""

    kernel: Pair = (1, 1)
    geometry: Geometry = POINTWISE

    def constants(self, x: MapSpec, out: MapSpec) -> dict[str, Any]:
        stride, padding, dilation, _ = self.geometry
        return {
            "pixels": pixels_of(out),
            **dict(zip(("height", "width"), x.shape[2:], strict=True)),
            **dict(zip(("out_height", "out_width"), out.shape[2:], strict=True)),
            **dict(zip(("step_y", "step_x"), stride, strict=True)),
            **dict(zip(("pad_y", "pad_x"), padding, strict=True)),
            **dict(zip(("gap_y", "gap_x"), dilation, strict=True)),
            **dict(zip(("KH", "KW"), self.kernel, strict=True)),
            "POINTWISE": self == ONE_PIXEL,
        }


ONE_PIXEL = Window()


class Product(NamedTuple):
    """out = epilogue(sources · filter) + residual, for a filter of [out, tap, in]."""

    sources: Sequence[tuple[MapSpec, bool]]  # each map, and whether it is upsampled
    out: MapSpec  # dense
    filter_shape: Pair  # its rows, and the distance between them
    window: Window = ONE_PIXEL
    residual: MapSpec | None = None
    is_transposed: bool = False  # the filter's rows are input channels
    group: int = 1  # true pixels in each pixel of `out`


def is_wide(*maps: MapSpec | None) -> bool:
    return any(x and pixels_of(x) * x.stride >= MAX_NARROW_ELEMENTS for x in maps)


def _is_vector(align: int, spec: MapSpec) -> bool:
    return align * spec.dtype.itemsize >= 16


class BoundProduct:
    def __init__(self, product: Product, precision: Precision) -> None:
        out = product.out
        maps = [x for x, _ in product.sources]
        depths = tuple(x.shape[1] for x in maps)
        strides = tuple(x.stride for x in maps)
        channels = out.shape[1]
        filter_rows, filter_stride = product.filter_shape
        residual_stride = product.residual.stride if product.residual else 0
        if product.is_transposed:
            align_c = alignment(channels, filter_stride)
            align_k = alignment(*depths, *strides)
        else:
            align_c = alignment(channels, residual_stride)
            align_k = alignment(*depths, *strides, filter_stride)

        card = card_of(out.device)
        tile = conv_tile(card, pixels_of(out), channels, min(depths))
        tile = tile.fitted(card, precision, _is_vector(min(align_c, align_k), out))
        self.parts = Parts(pixels_of(out), tile.rows, product.group)
        self.new_moments = partial(
            torch.empty,
            (2, channels // product.group, self.parts.total),
            dtype=torch.float32,
            device=out.device,
        )
        self._approximate = may_approximate(out)
        self._multiply = BoundKernel(
            kernels.conv_kernel,
            (ceil_div(pixels_of(out), tile.rows) * ceil_div(channels, tile.columns),),
            out.device,
            strides=strides,
            depths=depths,
            filter_stride=filter_stride,
            filter_rows=filter_rows,
            residual_stride=residual_stride,
            channels=channels,
            **product.window.constants(maps[0], out),
            UPSAMPLED=sum(upsample << i for i, (_, upsample) in enumerate(product.sources)),
            TRANSPOSED=product.is_transposed,
            GROUP=product.group,
            EVEN=all(depth % tile.depth == 0 for depth in depths),
            ALIGN_C=align_c,
            ALIGN_K=align_k,
            WIDE=is_wide(out, product.residual, *maps),
            TF32=precision is Precision.TF32,
            BLOCK_P=tile.rows,
            BLOCK_C=tile.columns,
            BLOCK_K=tile.depth,
            num_warps=tile.warps(card, has_residual=product.residual is not None),
            num_stages=tile.stages,
        )

    def __call__(
        self,
        maps: Sequence[Tensor],
        filter_: Tensor,
        out: Tensor,
        epilogue: Epilogue = NO_EPILOGUE,
        residual: Tensor | None = None,
        moments: Tensor | None = None,
    ) -> Tensor:
        """Fills and returns `out`. It also fills `moments`, if given one of `new_moments`."""
        options = epilogue_args(epilogue, self._approximate).values()
        self._multiply(tuple(maps), filter_, residual, out, moments, epilogue.gate, *options)
        return out


def bind_weight_gradient(
    pairs: Sequence[tuple[MapSpec, MapSpec]], window: Window, rows: int, precision: Precision
) -> Callable[[Sequence[tuple[Tensor, Tensor]], Tensor], Tensor]:
    """Fills a dense [rows, tap, in] from (gradient, source) pairs, whose columns lie side by side.

    Only a 1×1 conv may have several. A padded gradient has more channels than `rows`.
    """
    first = pairs[0][0]
    channels = first.shape[1]
    taps = prod(window.kernel)
    depths = [x.shape[1] for _, x in pairs]
    align_c = alignment(channels, *(grad.stride for grad, _ in pairs))
    align_k = alignment(*depths, *(x.stride for _, x in pairs))
    card = card_of(first.device)
    tile, waves = weight_gradient_tile(channels, min(depths))
    tile = tile.fitted(card, precision, _is_vector(min(align_c, align_k), first))
    tiles = [taps * ceil_div(channels, tile.rows) * ceil_div(n, tile.columns) for n in depths]
    steps = ceil_div(max(pixels_of(grad) for grad, _ in pairs), tile.depth)
    spans = min(max(waves * card.multiprocessors // max(tiles), 1), steps)
    width = taps * sum(depths)
    new_partial = partial(
        torch.empty, (spans, channels, width), dtype=torch.float32, device=first.device
    )
    products = [
        BoundKernel(
            kernels.weight_gradient_kernel,
            (tiles[i], spans),
            first.device,
            grad_stride=grad.stride,
            x_stride=x.stride,
            partial_stride=width,
            column=sum(depths[:i]),
            channels=channels,
            depth=depths[i],
            span=ceil_div(pixels_of(grad), spans * tile.depth) * tile.depth,
            **window.constants(x, grad),
            ALIGN_C=align_c,
            ALIGN_K=align_k,
            WIDE=is_wide(grad, x) or spans * channels * width >= MAX_NARROW_ELEMENTS,
            TF32=precision is Precision.TF32,
            BLOCK_P=tile.depth,
            BLOCK_C=tile.rows,
            BLOCK_K=tile.columns,
            num_stages=tile.stages,
        )
        for i, (grad, x) in enumerate(pairs)
    ]
    sum_spans = bind_sum_rows(spans, channels * width, rows * width, first.device)

    def weight_gradient(tensors: Sequence[tuple[Tensor, Tensor]], out: Tensor) -> Tensor:
        sums = new_partial()
        for multiply, (grad, x) in zip(products, tensors, strict=True):
            multiply(grad, x, sums)
        sum_spans(sums, out)
        return out

    return weight_gradient


def bind_sum_rows(rows: int, stride: int, size: int, device: torch.device) -> BoundKernel:
    """Takes fp32 [rows, stride], and what gets the sums of its first `size` columns."""
    block_rows = min(max(power_of_two(rows), 4), 16) if size > LARGE_FILTER else 128
    block_columns = TILE_ELEMENTS // block_rows
    return BoundKernel(
        kernels.sum_rows_kernel,
        (ceil_div(size, block_columns),),
        device,
        rows=rows,
        stride=stride,
        size=size,
        ALIGN=alignment(stride, size),
        BLOCK_R=block_rows,
        BLOCK_E=block_columns,
    )
