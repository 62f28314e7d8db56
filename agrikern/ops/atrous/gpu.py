"""Binds the kernels of kernels.py and filter_kernels.py to one shape."""

from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.atrous import filter_kernels, kernels
from agrikern.ops.atrous.arguments import POOL, Atrous, Pointwise, dilated
from agrikern.ops.atrous.saved import BlendGradients, Switched
from agrikern.ops.conv.arguments import Geometry
from agrikern.ops.norm import NO_EPILOGUE, Epilogue
from agrikern.ops.triton_common import epilogue_args
from agrikern.ops.triton_vectors import floats, gradient_for, layer_tiles
from agrikern.runtime.maps import MapSpec, pixel_stride
from agrikern.runtime.triton_launch import (
    BoundKernel,
    Spans,
    Tile,
    alignment,
    ceil_div,
    power_of_two,
)

BLENDS_IN_CONV = False
MERGE_CHANNELS = 32
LINEAR_OUTPUTS = 16
LINEAR_INPUTS = 256
PLANE_PIXELS = 128  # one for each thread
FILTER_ELEMENTS = 2048


def _merging(device: torch.device, groups: int, rows: int, channels: int) -> BoundKernel:
    grid = groups, ceil_div(channels, MERGE_CHANNELS)
    return BoundKernel(
        kernels.merge_kernel, grid, device, rows=rows, channels=channels, BLOCK_C=MERGE_CHANNELS
    )


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _Context:
    """x + conv(mean x), for one shape of x. The passes of others may make its partial sums."""

    def __init__(self, x: MapSpec) -> None:
        batch, channels, height, width = x.shape
        device = x.device
        like = torch.empty(x.shape, device="meta")
        self.spans = spans = Spans.of(like)
        self.new_partial = floats(device, batch, spans.count, channels)
        self.align = alignment(channels)
        self.sizes = {"area": height * width, "channels": channels}
        self._new_vectors = floats(device, batch, channels)
        self._per_pixel = 1 / (height * width)
        self._sums = BoundKernel(
            kernels.sums_kernel, spans.grid, device, span=spans.pixels, **self.sizes, **spans.blocks
        )
        self._merge = _merging(device, groups=batch, rows=spans.count, channels=channels)
        self._linear = BoundKernel(
            kernels.linear_kernel,
            (batch, ceil_div(channels, LINEAR_OUTPUTS)),
            device,
            channels=channels,
            ALIGN=self.align,
            BLOCK_O=LINEAR_OUTPUTS,
            BLOCK_I=LINEAR_INPUTS,
        )
        self._linear_gradient = BoundKernel(
            kernels.linear_gradient_kernel,
            (layer_tiles(channels, channels),),
            device,
            batch=batch,
            channels=channels,
        )
        tile = Tile.filling(like.shape)
        self._offset = BoundKernel(
            kernels.offset_kernel,
            tile.image_grid(like),
            device,
            ALIGN=self.align,
            BLOCK_P=tile.pixels,
            BLOCK_C=tile.channels,
            **self.sizes,
        )

    def strided(self, x: Tensor) -> tuple[Tensor, int, int]:
        stride: Any = pixel_stride(x)
        return x, stride, alignment(self.align, stride)

    def partial_sums(self, x: Tensor) -> Tensor:
        sums = self.new_partial()
        self._sums(*self.strided(x), sums)
        return sums

    def offsets(self, sums: Tensor, conv: Pointwise) -> tuple[Tensor, Tensor]:
        """Each image's mean and the offset that it gives, both [B, C]."""
        mean = self._new_vectors()
        offsets = self._new_vectors()
        self._merge(sums, mean, self._per_pixel)
        self._linear(mean, conv.weight.contiguous(), conv.bias.contiguous(), offsets, 1.0, False)
        return mean, offsets

    def gradients(self, sums: Tensor, mean: Tensor, conv: Pointwise) -> tuple[Tensor, Pointwise]:
        """From a gradient's partial sums: what each pixel gets through the mean, and the conv's."""
        grad_offsets = self._new_vectors()
        spread = self._new_vectors()
        grads = Pointwise(*map(gradient_for, conv))  # type: ignore[arg-type]
        self._merge(sums, grad_offsets, 1.0)
        self._linear(grad_offsets, conv.weight.contiguous(), None, spread, self._per_pixel, True)
        self._linear_gradient(grad_offsets, mean, grads.weight, grads.bias)
        return spread, grads

    def add_(self, x: Tensor, offsets: Tensor, epilogue: Epilogue) -> Tensor:
        self._offset(x, offsets, *epilogue_args(epilogue).values())
        return x


class _Phases:
    """The far conv's input gradient without a dilation, which cuDNN is slow at beside a stride.

    Output o = rate·b + phase reads input rate·(stride·b + tap) + stride·phase − padding, so each
    phase is an image of an undilated conv. If the stride and the rate have no common factor, no
    input belongs to two phases. A `rate` of 1 stands for a conv that is left as it is.
    """

    def __init__(self, out: MapSpec, kernel: torch.Size, far: Geometry) -> None:
        batch, channels, height, width = out.shape
        self.stride = far.stride[0]
        self.padding = far.padding[0]
        is_square = all(y == x for y, x in (far.stride, far.padding, far.dilation))
        applies = is_square and self.stride > 1 and gcd(self.stride, far.dilation[0]) == 1
        self.rate = far.dilation[0] if applies else 1
        rows = ceil_div(height, self.rate)
        columns = ceil_div(width, self.rate)
        self.covered = self.rate**2 * rows * columns
        self.input_height = self.stride * (rows - 1) + kernel[0]
        self.input_width = self.stride * (columns - 1) + kernel[1]
        stacked = out.dense((batch * self.rate**2, channels, rows, columns))
        self.new: Any = stacked.allocator() if applies else lambda: None
        self.input_gradient = partial(torch.conv_transpose2d, stride=far.stride, groups=far.groups)


class BoundPasses:
    def __init__(self, x: MapSpec, out: MapSpec, kernel: torch.Size, geometry: Geometry) -> None:
        batch, channels, height, width = x.shape
        _, outputs, out_height, out_width = out.shape
        device = x.device
        self._pre = pre = _Context(x)
        self._post = post = _Context(out)
        self.phases = phases = _Phases(out, kernel, dilated(geometry))
        self._new_u = x.allocator()
        self._new_out = out.allocator()
        self._new_projected = floats(device, batch, 1, height, width)
        self._new_switch = floats(device, batch, 1, out_height, out_width)
        self._new_partial_bias = floats(device, batch, pre.spans.count)

        tile = Tile.of(channels, elements=1024)
        self._context = BoundKernel(
            kernels.context_kernel,
            (batch * ceil_div(height * width, tile.pixels),),
            device,
            x_stride=x.stride,
            ALIGN=alignment(channels, x.stride),
            BLOCK_P=tile.pixels,
            BLOCK_C=tile.channels,
            **pre.sizes,
        )

        def local_mean(area: int, **constants: Any) -> BoundKernel:
            return BoundKernel(
                kernels.local_mean_kernel,
                (batch * ceil_div(area, PLANE_PIXELS),),
                device,
                height=height,
                width=width,
                STRIDE_Y=geometry.stride[0],
                STRIDE_X=geometry.stride[1],
                BLOCK_P=PLANE_PIXELS,
                **constants,
            )

        self._pool = local_mean(out_height * out_width, TRANSPOSED=False, TAPS=POOL)
        self._unpool = local_mean(
            height * width, TRANSPOSED=True, TAPS=ceil_div(POOL, min(geometry.stride))
        )
        self._blend = BoundKernel(
            kernels.blend_kernel,
            post.spans.grid,
            device,
            span=post.spans.pixels,
            ALIGN=post.align,
            **post.sizes,
            **post.spans.blocks,
        )
        tile = Tile.of(outputs, elements=1024)
        self._blend_backward = BoundKernel(
            kernels.blend_backward_kernel,
            (batch * ceil_div(phases.covered, tile.pixels),),
            device,
            height=out_height,
            width=out_width,
            channels=outputs,
            RATE=phases.rate,
            BLOCK_P=tile.pixels,
            BLOCK_C=tile.channels,
        )
        self._join = BoundKernel(
            kernels.join_gradients_kernel,
            pre.spans.grid,
            device,
            span=pre.spans.pixels,
            width=width,
            phase_height=phases.input_height,
            phase_width=phases.input_width,
            STRIDE=phases.stride,
            RATE=phases.rate,
            PADDING=phases.padding,
            INVERSE=pow(phases.stride, -1, phases.rate),
            ALIGN=pre.align,
            **pre.sizes,
            **pre.spans.blocks,
        )
        rows = batch * pre.spans.count
        self._merge_direction = _merging(device, groups=1, rows=rows, channels=channels)
        self._merge_bias = _merging(device, groups=1, rows=rows, channels=1)

    def switched(self, x: Tensor, weights: Atrous) -> Switched:
        mean, offsets = self._pre.offsets(self._pre.partial_sums(x), weights.pre_context)
        result = Switched(mean=mean, u=self._new_u(), switch=self._new_switch())
        projected = self._new_projected()
        self._context(x, offsets, weights.switch.weight.contiguous(), result.u, projected)
        self._pool(projected, weights.switch.bias, result.switch)
        return result

    def blend(
        self, near: Tensor, far: Tensor, switch: Tensor, conv: Pointwise, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        o = self._new_out()
        sums = self._post.new_partial()
        self._blend(near, far, switch, o, sums)
        mean, offsets = self._post.offsets(sums, conv)
        return mean, self._post.add_(o, offsets, epilogue)

    def blend_gradients(
        self, grad: Tensor, near: Tensor, far: Tensor, switch: Tensor, mean: Tensor, conv: Pointwise
    ) -> BlendGradients:
        spread, grad_conv = self._post.gradients(self._post.partial_sums(grad), mean, conv)
        grads = BlendGradients(
            near=self._new_out(),
            far=self._new_out(),
            far_phases=self.phases.new(),
            switch=self._new_switch(),
            post_context=grad_conv,
        )
        inputs = *self._post.strided(grad), spread, _dense(near), _dense(far), switch
        self._blend_backward(*inputs, grads.near, grads.far, grads.far_phases, grads.switch)
        return grads

    def input_gradients(
        self,
        through_near: Tensor,
        through_far: Tensor,
        grad_switch: Tensor,
        switched: Switched,
        weights: Atrous,
    ) -> tuple[Tensor, Pointwise, Pointwise]:
        grad_u = _dense(through_near)
        grad_projected = self._new_projected()
        self._unpool(grad_switch, None, grad_projected)
        sums = self._pre.new_partial()
        direction_sums = self._pre.new_partial()
        bias_sums = self._new_partial_bias()
        maps = grad_u, _dense(through_far), _dense(switched.u)
        direction = weights.switch.weight.contiguous()
        self._join(*maps, grad_projected, direction, sums, direction_sums, bias_sums)

        grad_switch_conv = Pointwise(*map(gradient_for, weights.switch))  # type: ignore[arg-type]
        self._merge_direction(direction_sums, grad_switch_conv.weight, 1.0)
        self._merge_bias(bias_sums, grad_switch_conv.bias, 1.0)
        spread, grad_pre = self._pre.gradients(sums, switched.mean, weights.pre_context)
        return self._pre.add_(grad_u, spread, NO_EPILOGUE), grad_pre, grad_switch_conv


def _with_steps(filter_: Tensor) -> tuple[Tensor, tuple[int, int]]:
    _, inputs, height, width = filter_.shape
    if filter_.is_contiguous(memory_format=torch.channels_last):
        return filter_, (1, inputs)
    return filter_.contiguous(), (height * width, 1)


class BoundFilters:
    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        outputs, inputs, height, width = weight.shape
        device = weight.device
        taps = power_of_two(height * width)
        sizes = {"inputs": inputs, "taps": height * width}
        tile = {"BLOCK_I": max(FILTER_ELEMENTS // taps, 1), "BLOCK_T": taps}
        self._new_filter = MapSpec(tuple(weight.shape), dtype, device, stride=inputs).allocator()
        self._new_moments = floats(device, outputs, 2)
        self._forward = BoundKernel(
            filter_kernels.standardize_kernel,
            (outputs,),
            device,
            out_steps=(1, inputs),
            **sizes,
            **tile,
        )
        self._backward = BoundKernel(
            filter_kernels.standardize_backward_kernel, (outputs,), device, **sizes, **tile
        )

    def forward(
        self, weight: Tensor, difference: Tensor, gamma: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The near and far filters, and each row's mean and reciprocal standard deviation."""
        results = self._new_filter(), self._new_filter(), self._new_moments()
        filters = *_with_steps(weight), *_with_steps(difference)
        self._forward(*filters, gamma.contiguous(), beta.contiguous(), *results)
        return results

    def backward(
        self, grad_near: Tensor, grad_far: Tensor, weight: Tensor, gamma: Tensor, moments: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Of the weight and the difference."""
        weight, steps = _with_steps(weight)
        results = torch.empty_like(weight), torch.empty_like(weight)
        grads = *_with_steps(grad_near), *_with_steps(grad_far)
        self._backward(*grads, weight, steps, gamma.contiguous(), moments, *results)
        return results
