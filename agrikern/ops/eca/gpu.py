"""Binds the kernels of kernels.py, and CBAM's pooling and scaling, to one shape."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.eca import kernels
from agrikern.ops.gates import forward_kernels
from agrikern.ops.triton_common import contiguous
from agrikern.ops.triton_vectors import floats, gradient_for
from agrikern.runtime.maps import MapSpec, pixel_stride
from agrikern.runtime.triton_launch import (
    MAX_IMAGE_SPANS,
    BoundKernel,
    Spans,
    Tile,
    alignment,
    ceil_div,
)

CONV_CHANNELS = 16  # with all spans, 8 values a thread for each tap


class BoundEca:
    """Three launches forward and four backward."""

    def __init__(self, x: MapSpec, size: int) -> None:
        batch, channels, height, width = x.shape
        like = torch.empty(x.shape, device="meta")
        spans = Spans.of(like)
        tile = Tile.filling(like.shape)
        blocks = ceil_div(channels, CONV_CHANNELS)
        self._align = alignment(channels, x.stride)
        self._new_map = x.allocator()
        self._new_vector = floats(x.device, batch, channels)
        self._new_pools = floats(x.device, batch, spans.count, 2, channels)
        self._new_products = floats(x.device, batch, spans.count, channels)
        self._new_tap_sums = floats(x.device, size + 1, batch * blocks)

        def bind(kernel: Any, grid: tuple[int, ...], **constants: Any) -> BoundKernel:
            sizes = {"area": height * width, "channels": channels}
            return BoundKernel(kernel, grid, x.device, **sizes, **constants)

        over_spans: Any = partial(
            bind, grid=spans.grid, x_stride=x.stride, span=spans.pixels, **spans.blocks
        )
        over_tiles = partial(
            bind, grid=tile.image_grid(like), BLOCK_P=tile.pixels, BLOCK_C=tile.channels
        )
        over_channels = partial(
            bind,
            grid=(batch, blocks),
            spans=spans.count,
            SIZE=size,
            SPANS=MAX_IMAGE_SPANS,
            BLOCK_C=CONV_CHANNELS,
        )
        self._pool = over_spans(forward_kernels.pool_kernel, ALIGN=self._align)
        self._gate = over_channels(kernels.gate_kernel)
        self._apply = over_tiles(
            forward_kernels.apply_kernel, logits=None, x_stride=x.stride, ALIGN=self._align
        )
        self._products = over_spans(kernels.products_kernel)
        self._mean_gradient = over_channels(kernels.mean_gradient_kernel)
        self._input_gradient = over_tiles(kernels.input_gradient_kernel)
        self._tap_gradient = BoundKernel(
            kernels.tap_gradient_kernel, (size + 1,), x.device, parts=batch * blocks, SIZE=size
        )

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        pools = self._new_pools()
        means = self._new_vector()
        gate = self._new_vector()
        out = self._new_map()
        self._pool(x, pools)
        self._gate(pools, contiguous(weight), bias, means, gate)
        self._apply(x, gate, out)
        return out, means, gate

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        means: Tensor,
        gate: Tensor,
        needs_grad_x: bool,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        stride: Any = pixel_stride(grad)
        upstream = grad, stride, alignment(self._align, stride)
        products = self._new_products()
        from_means = self._new_vector()
        tap_sums = self._new_tap_sums()
        self._products(*upstream, x, products)
        self._mean_gradient(products, contiguous(weight), means, gate, from_means, tap_sums)
        grad_x = None
        if needs_grad_x:
            grad_x = self._new_map()
            self._input_gradient(*upstream, gate, from_means, grad_x)
        grad_weight = gradient_for(weight)
        grad_bias = gradient_for(bias)
        self._tap_gradient(tap_sums, grad_weight, grad_bias)
        return grad_x, grad_weight, grad_bias
