"""Binds the kernels of kernels.py to one shape."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.criss_cross import kernels
from agrikern.ops.criss_cross.reference import split
from agrikern.ops.triton_vectors import floats, gradient_for
from agrikern.runtime.maps import MapSpec, pixel_stride
from agrikern.runtime.triton_launch import (
    BoundKernel,
    Tile,
    alignment,
    card_of,
    ceil_div,
    is_ampere_or_newer,
    power_of_two,
)

MAX_DEPTH = 128  # one tile holds a pixel's whole query
BLOCK = 32  # P5 at 640² is one tile, and P4 two
BLOCK_C = 64
WIDEST_BLOCK_BYTES = 80 * 1024  # of shared memory, for a line of 128 pixels
STACK_BLOCK = 1024


def refusal(x: Tensor, depth: int) -> str | None:
    if depth > MAX_DEPTH:
        return f"queries of over {MAX_DEPTH} channels"
    return None if is_ampere_or_newer(x.device) else "tl.dot needs compute capability 8.0"


def _backward_block(length: int, depth: int, spec: MapSpec) -> int:
    """The whole line, if its scores and their gradient fit in the registers."""
    if spec.dtype is torch.float32 or length <= BLOCK:
        return BLOCK
    if length <= 64:
        return 64 if depth <= 64 else BLOCK
    if depth > 32:
        return BLOCK
    fits = length <= 128 and card_of(spec.device).shared_bytes >= WIDEST_BLOCK_BYTES
    return 128 if fits else 64


class BoundCrissCross:
    def __init__(
        self,
        maps: Sequence[MapSpec],
        depth: int,
        residual: MapSpec | None,
        out: MapSpec,
        keep: bool,
    ) -> None:
        batch, channels, height, width = out.shape
        device = out.device
        q, k, v = maps if len(maps) == 3 else [maps[0]] * 3
        wide = out._replace(dtype=torch.float32)
        self._depth = depth
        self._dtype = v.dtype
        self._new_out = out.allocator()
        self._new_attended = wide.allocator()
        self._new_softmaxes = floats(device, batch, height, width, 2)
        self._align = alignment(channels, v.stride, v.shape[1])

        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        common = {
            "q_stride": q.stride,
            "k_stride": k.stride,
            "v_stride": v.stride,
            "depth": depth,
            "channels": channels,
            "ALIGN_D": alignment(depth, q.stride, k.stride, q.shape[1]),
            "PRECISION": "tf32" if tf32 else "ieee",
            "BLOCK_D": max(power_of_two(depth), 16),
        }
        # The number of lines, their length, and the step between their pixels: rows, then columns.
        directions = (batch * height, width, 1), (batch * width, height, width)
        residual_stride = residual.stride if residual else 0
        self._forward = [
            BoundKernel(
                kernels.forward_kernel,
                (lines * ceil_div(length, BLOCK), ceil_div(channels, BLOCK_C)),
                device,
                residual_stride=residual_stride,
                length=length,
                step=step,
                KEEP=keep,
                COLUMN=is_column,
                ALIGN=alignment(self._align, residual_stride),
                BLOCK=BLOCK,
                BLOCK_C=BLOCK_C,
                **common,
            )
            for is_column, (lines, length, step) in enumerate(directions)
        ]
        if not keep:
            return

        pixels = batch * height * width
        tile = Tile.of(channels)
        partials = ceil_div(pixels, tile.pixels)
        self._new_deltas = floats(device, pixels)
        self._new_partial = floats(device, partials)
        self._new_narrow = out._replace(dtype=v.dtype).allocator()
        self._new_grads = [spec.allocator() for spec in maps]
        self._delta = BoundKernel(
            kernels.delta_kernel,
            (partials,),
            device,
            pixels=pixels,
            channels=channels,
            BLOCK_P=tile.pixels,
            BLOCK_C=tile.channels,
        )
        block = _backward_block(max(height, width), depth, v)
        is_whole = max(height, width) <= block
        # A gradient of more terms than its row's and its column's is summed in fp32.
        self._new_carried = [
            spec._replace(dtype=torch.float32).allocator()
            for spec in maps
            if not is_whole and v.dtype is not torch.float32
        ]
        self._backward = [
            BoundKernel(
                kernels.backward_kernel,
                (lines,),
                device,
                grad_qk_stride=q.shape[1],
                grad_v_stride=v.shape[1],
                length=length,
                step=step,
                is_column=is_column,
                partials=partials,
                WHOLE=is_whole,
                BLOCK=block,
                BLOCK_C=BLOCK_C if block < 128 and v.dtype.itemsize == 2 else 32,
                num_warps=8 if block == 128 else 4,
                num_stages=2,
                **common,
            )
            for is_column, (lines, length, step) in enumerate(directions)
        ]

    def forward(
        self, maps: Sequence[Tensor], gamma: Tensor | None, residual: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        out = self._new_out()
        attended = self._new_attended()
        of_rows = self._new_softmaxes()
        softmaxes = self._new_softmaxes()
        qkv = split(maps, self._depth)
        for along_lines in self._forward:
            along_lines(*qkv, residual, gamma, attended, of_rows, softmaxes, out)
        return out, attended, softmaxes

    def _upstream(self, grad: Tensor) -> tuple[Tensor, int, int]:
        stride: Any = pixel_stride(grad)
        return grad, stride, alignment(self._align, stride)

    def backward(
        self,
        grad: Tensor,
        maps: Sequence[Tensor],
        gamma: Tensor | None,
        attended: Tensor,
        softmaxes: Tensor,
    ) -> tuple[Tensor | None, Tensor, list[Tensor]]:
        deltas = self._new_deltas()
        partial = self._new_partial()
        narrow = None if grad.dtype is self._dtype else self._new_narrow()
        self._delta(*self._upstream(grad), attended, narrow, deltas, partial)
        grad = grad if narrow is None else narrow

        grad_gamma = gradient_for(gamma)
        grads = [new() for new in self._new_grads]
        carried = [new() for new in self._new_carried]
        inputs = *self._upstream(grad), *split(maps, self._depth), gamma, softmaxes, deltas, partial
        sums = split(carried, self._depth) if carried else [None] * 3
        outputs = grad_gamma, *split(grads, self._depth), *sums
        for along_lines in self._backward:
            along_lines(*inputs, *outputs)
        return grad_gamma, grad, grads


class BoundStack:
    def __init__(
        self, parts: Sequence[Tensor | None], rows: Sequence[int], dtype: torch.dtype
    ) -> None:
        present = [
            (start, part)
            for start, part in zip(accumulate(rows, initial=0), parts, strict=False)
            if part is not None
        ]
        first = present[0][1]
        width = prod(first.shape[1:])
        total = sum(rows) * width

        def bind(starts: tuple[int, ...], sizes: tuple[int, ...]) -> BoundKernel:
            return BoundKernel(
                kernels.stack_kernel,
                (ceil_div(total, STACK_BLOCK),),
                first.device,
                starts=starts,
                sizes=sizes,
                total=total,
                ALIGN=alignment(*starts, *sizes, total),
                BLOCK=STACK_BLOCK,
            )

        self._shape = (sum(rows), *first.shape[1:])
        self._dtype = dtype
        self._parts_dtype = first.dtype
        self._slices = [slice(start, start + len(part)) for start, part in present]
        self._stack = bind(
            starts=tuple(start * width for start, _ in present),
            sizes=tuple(part.numel() for _, part in present),
        )
        self._cast = bind(starts=(0,), sizes=(total,))

    def forward(self, parts: Sequence[Tensor]) -> Tensor:
        out = parts[0].new_empty(self._shape, dtype=self._dtype)
        self._stack(tuple(part.contiguous() for part in parts), out)
        return out

    def backward(self, grad: Tensor) -> list[Tensor]:
        if grad.dtype is not self._parts_dtype:
            narrow = grad.contiguous()
            grad = grad.new_empty(self._shape, dtype=self._parts_dtype)
            self._cast((narrow,), grad)
        return [grad[rows] for rows in self._slices]
