"""Binds the kernels of map_kernels.py and conv_kernels.py to one shape."""

from functools import partial
from typing import Any

from torch import Tensor

from agrikern.ops.coordinate import conv_kernels, map_kernels
from agrikern.ops.coordinate.arguments import CoordinateGate, Strips
from agrikern.ops.triton_common import contiguous
from agrikern.ops.triton_vectors import floats, gradient_for, layer_tiles
from agrikern.runtime.maps import MapSpec, pixel_stride
from agrikern.runtime.triton_launch import (
    TILE_ELEMENTS,
    BoundKernel,
    Tile,
    alignment,
    ceil_div,
    power_of_two,
)

# A patch's partial sums are a quarter of its own bytes in half precision. 8 warps hold it in 32
# registers a thread.
SUMS_PATCH = {"SIDE": 16, "BLOCK_C": 32, "num_warps": 8}
SCALE_SIDE = 8
GRADIENT_STRIPS = 64  # in one part of a weight's gradient: four steps of `layer_gradient`
MAX_GRADIENT_PARTS = 64
CONVS = 3


def _dot_side(channels: int) -> int:
    """An fp32 dot keeps its operands in registers, and 64 would spill."""
    return min(max(power_of_two(channels), 16), 32)


class BoundCoordinates:
    """Five launches forward and seven backward, beside the norm's."""

    def __init__(self, x: MapSpec, hidden: MapSpec) -> None:
        batch, channels, height, width = x.shape
        _, narrow, strips, _ = hidden.shape
        rows = batch * height
        self._align = alignment(channels, x.stride)
        self._new_map = x.allocator()
        self._new_hidden = hidden.allocator()
        self._new_strips = floats(x.device, strips, channels)
        side = SUMS_PATCH["SIDE"]
        self._new_sums = floats(x.device, ceil_div(max(height, width), side), strips, channels)
        sizes = {"height": height, "width": width, "rows": rows, "channels": channels}

        def over_patches(kernel: Any, **constants: Any) -> BoundKernel:
            patches = ceil_div(height, constants["SIDE"]) * ceil_div(width, constants["SIDE"])
            grid = batch * patches, ceil_div(channels, constants["BLOCK_C"])
            return BoundKernel(kernel, grid, x.device, **sizes, **constants)

        def bind_conv(inputs: int, outputs: int, transposed: bool, sigmoid: bool) -> BoundKernel:
            block = conv_kernels.BLOCK_P.value
            blocks = ceil_div(rows, block) + ceil_div(strips - rows, block)
            return BoundKernel(
                conv_kernels.strip_conv_kernel,
                (blocks, ceil_div(outputs, _dot_side(outputs))),
                x.device,
                rows=rows,
                strips=strips,
                inputs=inputs,
                outputs=outputs,
                TRANSPOSED=transposed,
                SIGMOID=sigmoid,
                BLOCK_I=_dot_side(inputs),
                BLOCK_O=_dot_side(outputs),
            )

        tile = Tile.of(channels, TILE_ELEMENTS // 4)
        self._sums = over_patches(
            map_kernels.strip_sums_kernel, x_stride=x.stride, strips=strips, **SUMS_PATCH
        )
        self._merge = BoundKernel(
            map_kernels.merge_strips_kernel,
            tile.grid(strips, channels),
            x.device,
            **sizes,
            strips=strips,
            ALIGN=alignment(channels),
            SIDE=side,
            BLOCK_P=tile.pixels,
            BLOCK_C=tile.channels,
        )
        self._scale = over_patches(
            map_kernels.scale_kernel, SIDE=SCALE_SIDE, BLOCK_C=tile.channels, num_warps=8
        )
        narrowing = partial(bind_conv, inputs=channels, outputs=narrow, sigmoid=False)
        widening = partial(bind_conv, inputs=narrow, outputs=channels)
        self._squeeze = narrowing(transposed=False)
        self._expand = widening(transposed=False, sigmoid=True)
        self._hidden_gradient = narrowing(transposed=True)
        self._mean_gradient = widening(transposed=True, sigmoid=False)

        parts = min(ceil_div(strips, GRADIENT_STRIPS), MAX_GRADIENT_PARTS)
        pitch = channels * narrow + max(channels, narrow)
        widths = {"channels": channels, "narrow": narrow, "pitch": pitch}
        self._new_gradient_parts = floats(x.device, CONVS, parts, pitch)
        self._gradient_parts = BoundKernel(
            conv_kernels.conv_gradients_kernel,
            (layer_tiles(narrow, channels), parts, CONVS),
            x.device,
            rows=rows,
            strips=strips,
            **widths,
        )
        self._merge_gradients = BoundKernel(
            conv_kernels.merge_gradients_kernel,
            (ceil_div(pitch, conv_kernels.MERGED.value), CONVS),
            x.device,
            parts=parts,
            **widths,
        )

    def _map_args(self, x: Tensor) -> tuple[Tensor, int, int]:
        """With its stride, which no plan knows of a gradient, and the alignment of both maps."""
        stride: Any = pixel_stride(x)
        return x, stride, alignment(self._align, stride)

    def _reduce(self, upstream: tuple[Any, int, int], x: Tensor, gates: Tensor | None) -> Tensor:
        sums = self._new_sums()
        strips = self._new_strips()
        self._sums(*upstream, x, gates, sums)
        self._merge(sums, gates, strips)
        return strips

    def squeeze(self, x: Tensor, gate: CoordinateGate) -> tuple[Tensor, Tensor]:
        means = self._reduce((None, 0, self._align), x, gates=None)
        squeezed = self._new_hidden()
        conv = gate.squeeze.contiguous(), contiguous(gate.squeeze_bias)
        self._squeeze(means, *conv, None, None, squeezed)
        return means, squeezed

    def apply(self, x: Tensor, hidden: Tensor, gate: CoordinateGate) -> tuple[Tensor, Tensor]:
        gates = self._new_strips()
        out = self._new_map()
        convs = gate.rows, gate.rows_bias, gate.columns, gate.columns_bias
        self._expand(hidden, *map(contiguous, convs), gates)
        self._scale(*self._map_args(x), gates, None, out)
        return out, gates

    def gate_gradients(
        self, grad: Tensor, x: Tensor, gates: Tensor, gate: CoordinateGate
    ) -> tuple[Tensor, Tensor]:
        grad_logits = self._reduce(self._map_args(grad), x, gates)
        grad_hidden = self._new_hidden()
        convs = gate.rows.contiguous(), None, gate.columns.contiguous(), None
        self._hidden_gradient(grad_logits, *convs, grad_hidden)
        return grad_logits, grad_hidden

    def input_gradient(
        self, grad: Tensor, gates: Tensor, grad_squeezed: Tensor, gate: CoordinateGate
    ) -> Tensor:
        grad_means = self._new_strips()
        grad_x = self._new_map()
        self._mean_gradient(grad_squeezed, gate.squeeze.contiguous(), None, None, None, grad_means)
        self._scale(*self._map_args(grad), gates, grad_means, grad_x)
        return grad_x

    def conv_gradients(
        self, strips: Strips, grad_squeezed: Tensor, grad_logits: Tensor, gate: CoordinateGate
    ) -> CoordinateGate:
        parts = self._new_gradient_parts()
        grads: Any = list(map(gradient_for, gate.tensors))
        self._gradient_parts(strips.means, strips.hidden, grad_squeezed, grad_logits, parts)
        self._merge_gradients(parts, *grads)
        return CoordinateGate(*grads)
