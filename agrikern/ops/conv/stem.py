# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""A conv of an image on a GPU, as a k×1 conv that makes several neighbouring pixels at once.

The image is copied with four channels and a border of zeros. The conv's input "pixel" is a run of
those pixels, which is whole vectors. Runs overlap: one starts every STEP pixels.
"""

from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.conv import pytorch
from agrikern.ops.conv.arguments import Filter, Geometry
from agrikern.ops.conv.gemm import BoundProduct, Product, Window, bind_weight_gradient
from agrikern.ops.conv.tiles import Precision
from agrikern.ops.norm import Epilogue
from agrikern.ops.triton_common import block_range
from agrikern.runtime.maps import MapSpec, cast
from agrikern.runtime.triton_launch import BoundKernel, ceil_div, power_of_two

COLORS = 4
STEP = 4
MAX_SIDE = 7  # of a filter
IMAGE_BLOCK = 1024  # pixels
FILTER_BLOCK = 512  # elements


# fmt: off
@triton.jit
def load_color(at, channel_stride, inside, COLOR: tl.constexpr, CHANNELS: tl.constexpr):
    if COLOR < CHANNELS:
        value = tl.load(at + COLOR * tl.cast(channel_stride, tl.int64), inside, other=0.0)
    else:
        value = tl.zeros(inside.shape, at.dtype.element_ty)
    return value


@triton.jit(do_not_specialize=["height", "width", "out_height", "out_width", "pad_y", "pad_x"])
def image_kernel(x, out, image_stride, channel_stride, row_stride, column_stride,
                 height, width, out_height, out_width, pad_y, pad_x,
                 CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    # Each image has its own programs, so that the divisions are in 32 bits.
    area = out_height * out_width
    image = (tl.program_id(0) // tl.cdiv(area, BLOCK)).to(tl.int64)
    i = tl.program_id(0) % tl.cdiv(area, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    row = i // out_width - pad_y
    column = i % out_width - pad_x
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    at = x + image * image_stride + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    even = tl.join(load_color(at, channel_stride, inside, 0, CHANNELS), load_color(at, channel_stride, inside, 2, CHANNELS))
    odd = tl.join(load_color(at, channel_stride, inside, 1, CHANNELS), load_color(at, channel_stride, inside, 3, CHANNELS))
    value = tl.reshape(tl.join(even, odd), (BLOCK, 4)).to(out.dtype.element_ty)
    tl.store(out + (image * area + i)[:, None] * 4 + tl.arange(0, 4)[None, :], value, (i < area)[:, None])


@triton.jit
def pack_stem_kernel(weight, packed, out_stride, in_stride, row_stride, column_stride, size, channels,
                     CHANNELS: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, RUN: tl.constexpr,
                     STRIDE: tl.constexpr, BLOCK: tl.constexpr):
    # packed[g, c, y, g · STRIDE + x, color] = weight[c, color, y, x], and the rest is zero
    e = block_range(0, BLOCK)
    color = e % 4
    y = e // (4 * RUN) % KH
    row = e // (4 * RUN * KH)
    x = e // 4 % RUN - row // channels * STRIDE
    at = weight + row % channels * out_stride + color * in_stride + y * row_stride + x * column_stride
    value = tl.load(at, (e < size) & (color < CHANNELS) & (x >= 0) & (x < KW), other=0.0)
    tl.store(packed + e, value, e < size)


@triton.jit
def unpack_stem_kernel(packed, grad, out_stride, in_stride, row_stride, column_stride, channels,
                       CHANNELS: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, RUN: tl.constexpr,
                       STRIDE: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    # The gradient of packing: grad[c, color, y, x] = Σ_g packed[g, c, y, g · STRIDE + x, color]
    e = block_range(0, BLOCK)
    color = e % 4
    x = e // 4 % RUN
    c = e // (4 * RUN * KH)
    mask = (c < channels) & (color < CHANNELS) & (x < KW)
    total = tl.zeros((BLOCK,), tl.float32)
    for g in tl.static_range(GROUP):
        total += tl.load(packed + e + g * 4 * (channels * KH * RUN + STRIDE), mask, other=0.0)
    at = grad + c * out_stride + color * in_stride + e // (4 * RUN) % KH * row_stride + x * column_stride
    tl.store(at, total.to(grad.dtype.element_ty), mask)
# fmt: on


def applies(image: Sequence[int], weight: Tensor, geometry: Geometry) -> bool:
    """For an image of this shape. Each row of the output must be whole groups."""
    _, channels, *kernel = weight.shape
    if channels > COLORS or geometry.groups > 1 or geometry.dilation != (1, 1):
        return False
    if not 1 < max(kernel) <= MAX_SIDE or STEP % geometry.stride[1]:
        return False
    width = geometry.output_size(image[2:], kernel)[1]
    return width * geometry.stride[1] % STEP == 0 and image[2] * image[3] < 2**30


class BoundStem:
    """It reads an image of any layout and floating-point dtype."""

    def __init__(self, x: MapSpec, filter_: Filter, geometry: Geometry, out: MapSpec) -> None:
        channels, colors, filter_height, filter_width = filter_.weight.shape
        batch, _, out_height, out_width = out.shape
        (step_y, step_x) = geometry.stride
        (pad_y, pad_x) = geometry.padding
        group = STEP // step_x
        run = max(power_of_two((group - 1) * step_x + filter_width), STEP)
        height = x.shape[2] + 2 * pad_y
        width = out_width // group * STEP + run - STEP
        image = out.dense((batch, COLORS, height, width))
        runs = out._replace(
            shape=(batch, COLORS * run, height, width // STEP), stride=COLORS * STEP
        )
        grouped = out.dense((batch, group * channels, out_height, out_width // group))
        window = Window((filter_height, 1), Geometry(stride=(step_y, 1)))
        packed_shape = (group * channels, filter_height * run * COLORS)
        precision = Precision.of(out)

        self._geometry = geometry
        self._new_image = image.allocator()
        self._new_output = out.allocator()
        self._new_packed = partial(torch.empty, packed_shape, dtype=out.dtype, device=out.device)
        self._copy_image = BoundKernel(
            image_kernel,
            (batch * ceil_div(height * width, IMAGE_BLOCK),),
            out.device,
            height=x.shape[2],
            width=x.shape[3],
            out_height=height,
            out_width=width,
            pad_y=pad_y,
            pad_x=pad_x,
            CHANNELS=colors,
            BLOCK=IMAGE_BLOCK,
        )
        layout = {
            "channels": channels,
            "CHANNELS": colors,
            "KH": filter_height,
            "KW": filter_width,
            "RUN": run,
            "STRIDE": step_x,
            "BLOCK": FILTER_BLOCK,
        }
        size = packed_shape[0] * packed_shape[1]
        self._pack = BoundKernel(
            pack_stem_kernel, (ceil_div(size, FILTER_BLOCK),), out.device, size=size, **layout
        )
        self._unpack = BoundKernel(
            unpack_stem_kernel,
            (ceil_div(size // group, FILTER_BLOCK),),
            out.device,
            GROUP=group,
            **layout,
        )
        self.product = BoundProduct(
            Product([(runs, False)], grouped, packed_shape, window, group=group), precision
        )
        self._weight_gradient = bind_weight_gradient(
            [(grouped, runs)], window, group * channels, precision
        )
        self._snapshot = self._packed(filter_.weight) if filter_.packed_for == "gpu" else None

    def _packed(self, weight: Tensor) -> Tensor:
        packed = self._new_packed()
        self._pack(weight, packed, *weight.stride())
        return packed

    def _runs(self, x: Tensor) -> Tensor:
        image = self._new_image()
        self._copy_image(x, image, *x.stride())
        return image

    def forward(
        self,
        maps: Sequence[Tensor],
        weight: Tensor,
        epilogue: Epilogue,
        residual: None,
        moments: Tensor | None = None,
    ) -> Tensor:
        packed = self._packed(weight) if self._snapshot is None else self._snapshot
        out = self._new_output()
        return self.product([self._runs(maps[0])], packed, out, epilogue, None, moments)

    def backward(
        self,
        grad: Tensor,
        maps: Sequence[Tensor],
        weight: Tensor,
        needs_grad_maps: Sequence[bool],
        needs_grad_weight: bool,
        direct: None,
        spent: Sequence[bool],
    ) -> tuple[Sequence[Tensor | None], Tensor | None]:
        """An image seldom needs a gradient, so cuDNN gives that one."""
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad_x = grad_weight = None
        if needs_grad_maps[0]:
            x = cast(maps[0], grad.dtype)
            grad_x, _ = pytorch.backward(grad, x, weight, self._geometry, True, False)
        if needs_grad_weight:
            packed = self._new_packed(dtype=torch.float32)
            self._weight_gradient([(grad, self._runs(maps[0]))], packed)
            grad_weight = torch.empty_like(weight)
            self._unpack(packed, grad_weight, *grad_weight.stride())
        return (grad_x,), grad_weight
