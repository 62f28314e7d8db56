"""Binds the kernels of forward_kernels.py, mlp_kernels.py and backward_kernels.py to one shape."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.gates import backward_kernels, forward_kernels, mlp_kernels
from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.ops.gates.saved import LogitGradient, Saved
from agrikern.ops.triton_common import contiguous
from agrikern.ops.triton_vectors import floats, gradient_for, layer_tiles
from agrikern.runtime.maps import MapSpec, pixel_stride
from agrikern.runtime.triton_launch import (
    MAX_IMAGE_SPANS,
    BoundKernel,
    Spans,
    Tile,
    alignment,
    ceil_div,
    power_of_two,
)

MLP_CHANNELS = 32  # 512 channels at batch 1 still make 16 programs
MLP_HIDDEN = 32
WINDOW_ELEMENTS = 2048


class _Mlp:
    """From the spans' partial results to the gate, and back to the pools."""

    def __init__(self, x: MapSpec, mlp: ChannelGate, spans: int) -> None:
        batch, channels, height, width = x.shape
        hidden = len(mlp.first)
        blocks = ceil_div(channels, MLP_CHANNELS)
        self._new_vector = floats(x.device, batch, channels)
        self._new_pair = floats(x.device, batch, 2, channels)
        self._new_parts = floats(x.device, batch, blocks, 2, hidden)
        self._new_hidden: Any = (
            (lambda: None) if mlp.second is None else floats(x.device, batch, 2, hidden)
        )

        def bind(kernel: Any, **constants: Any) -> BoundKernel:
            tile = {"BLOCK_H": MLP_HIDDEN, "BLOCK_C": MLP_CHANNELS}
            sizes = {"channels": channels, "hidden": hidden}
            return BoundKernel(kernel, (batch, blocks), x.device, **sizes, **tile, **constants)

        area = height * width
        slope = float(mlp.slope)
        merging = {"spans": spans, "SPANS": MAX_IMAGE_SPANS}
        gating = {"WITH_MAX": mlp.with_max, "HARD": mlp.hard_sigmoid}
        self._hidden = bind(mlp_kernels.hidden_kernel, area=area, **merging)
        self._gate = bind(mlp_kernels.mlp_kernel, slope=slope, **gating)
        self._hidden_gradient = bind(
            mlp_kernels.hidden_gradient_kernel, SHARED=mlp.share_ties, **merging, **gating
        )
        self._pooled_gradient = bind(
            mlp_kernels.pooled_gradient_kernel,
            area=area,
            slope=slope,
            WITH_MAX=mlp.with_max,
            SHARED=mlp.share_ties,
        )

    def forward(self, partial_pools: Tensor, mlp: ChannelGate) -> Saved:
        first, *others = map(contiguous, mlp.tensors)
        saved = Saved(
            pooled=self._new_pair(),
            gate=self._new_vector(),
            before=self._new_hidden(),
            active=self._new_hidden(),
        )
        parts = self._new_parts()
        self._hidden(partial_pools, first, saved.pooled, parts)
        self._gate(parts, *others, saved.before, saved.active, saved.gate)
        return saved

    def backward(
        self, partial_sums: Tensor, partial_ties: Tensor, saved: Saved, mlp: ChannelGate
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the pools, the hidden vectors and the logits; each channel's ties."""
        grad_logits = self._new_pair()
        grad_hidden = grad_logits if mlp.second is None else self._new_hidden()
        grad_pooled = self._new_pair()
        ties = self._new_vector()
        parts = self._new_parts()
        self._hidden_gradient(
            partial_sums, partial_ties, saved.gate, contiguous(mlp.second), grad_logits, ties, parts
        )
        self._pooled_gradient(
            parts, saved.before, mlp.first.contiguous(), ties, grad_hidden, grad_pooled
        )
        return grad_pooled, grad_hidden, grad_logits, ties


class BoundGates:
    """Six launches forward and seven backward, of which the spatial half takes two and two."""

    def __init__(self, x: MapSpec, channel: ChannelGate, spatial: SpatialGate | None) -> None:
        batch, channels, height, width = x.shape
        like = torch.empty(x.shape, device="meta")
        spans = Spans.of(like)
        self._align = alignment(channels, x.stride)
        self._mlp = _Mlp(x, channel, spans.count)
        self._new_map = x.allocator()
        self._new_pools = floats(x.device, batch, spans.count, 2, channels)
        self._new_partial = floats(x.device, batch, spans.count, channels)
        self._new_planes = floats(x.device, batch, 2, height, width)
        self._new_plane = floats(x.device, batch, 1, height, width)

        on_map = partial(BoundKernel, x_stride=x.stride, area=height * width, channels=channels)
        over_spans = partial(on_map, span=spans.pixels, **spans.blocks)
        tile = Tile.filling(like.shape)
        over_tiles = partial(on_map, BLOCK_P=tile.pixels, BLOCK_C=tile.channels)
        max_plane = int(not (spatial and spatial.max_first))
        shares_pixel_ties = bool(spatial and spatial.share_ties)
        ties = {
            "MAX_PLANE": max_plane,
            "PIXEL_SHARED": shares_pixel_ties,
            "SHARED": channel.share_ties,
        }
        self._pool = over_spans(
            forward_kernels.pool_kernel, spans.grid, x.device, ALIGN=self._align
        )
        self._apply = over_tiles(
            forward_kernels.apply_kernel, tile.image_grid(like), x.device, ALIGN=self._align
        )
        self._gate_gradient = over_spans(
            backward_kernels.gate_gradient_kernel, spans.grid, x.device, **ties
        )
        self._input_gradient = over_tiles(
            backward_kernels.input_gradient_kernel, tile.image_grid(like), x.device, **ties
        )

        size = spatial.weight.shape[2] if spatial else 1
        taps = power_of_two(size * size)
        pixels = max(WINDOW_ELEMENTS // taps, 1)
        windows = batch * ceil_div(height * width, pixels)
        conv_rows = 2 * size * size + 1 if spatial else 0
        if spatial:
            rows = Tile.of(channels, elements=1024)
            grid = rows.image_grid(like)[:1]
            over_pixels = partial(
                on_map, MAX_PLANE=max_plane, BLOCK_P=rows.pixels, BLOCK_C=rows.channels
            )
            self._planes = over_pixels(
                forward_kernels.planes_kernel, grid, x.device, ALIGN=self._align
            )
            self._logit_gradient = over_pixels(
                backward_kernels.logit_gradient_kernel, grid, x.device, SHARED=shares_pixel_ties
            )
            over_windows = partial(
                BoundKernel, height=height, width=width, SIZE=size, TAPS=taps, BLOCK_P=pixels
            )
            self._logits = over_windows(forward_kernels.logits_kernel, (windows,), x.device)
            self._conv_gradient = over_windows(
                backward_kernels.conv_gradient_kernel, (windows,), x.device
            )
            self._new_conv_partial = floats(x.device, conv_rows, windows)

        hidden = len(channel.first)
        first_tiles = layer_tiles(hidden, channels)
        second_tiles = 0 if channel.second is None else first_tiles
        self._weight_gradients = BoundKernel(
            backward_kernels.weight_gradients_kernel,
            (first_tiles + second_tiles + conv_rows,),
            x.device,
            rows=2 * batch,
            columns=windows,
            channels=channels,
            hidden=hidden,
            first_tiles=first_tiles,
            second_tiles=second_tiles,
            SIZE=size,
        )

    def channel_gate(self, x: Tensor, mlp: ChannelGate) -> Saved:
        pools = self._new_pools()
        self._pool(x, pools)
        return self._mlp.forward(pools, mlp)

    def spatial_logits(
        self, x: Tensor, gate: Tensor, spatial: SpatialGate
    ) -> tuple[Tensor, Tensor]:
        planes = self._new_planes()
        logits = self._new_plane()
        self._planes(x, gate, planes)
        self._logits(planes, spatial.weight, spatial.weight.stride(), spatial.bias, logits)
        return planes, logits

    def apply(self, x: Tensor, saved: Saved) -> Tensor:
        out = self._new_map()
        self._apply(x, saved.gate, saved.logits, out)
        return out

    def _upstream(self, grad: Tensor) -> tuple[Tensor, int, int]:
        """With its stride, which no plan knows, and the alignment that it shares with x."""
        stride: Any = pixel_stride(grad)
        return grad, stride, alignment(self._align, stride)

    def logit_gradient(
        self, grad: Tensor, x: Tensor, saved: Saved, spatial: SpatialGate
    ) -> LogitGradient:
        found = LogitGradient(grad=self._new_plane(), ties=self._new_plane())
        self._logit_gradient(
            *self._upstream(grad), x, saved.gate, saved.planes, saved.logits, found.grad, found.ties
        )
        return found

    def gradients(
        self,
        grad: Tensor,
        x: Tensor,
        saved: Saved,
        channel: ChannelGate,
        spatial: SpatialGate | None,
        logits: LogitGradient,
        needs_grad_x: bool,
    ) -> list[Tensor | None]:
        grad_planes = conv_partial = grad_weight = grad_strides = grad_bias = None
        if spatial:
            weight = spatial.weight
            grad_planes = self._new_planes()
            conv_partial = self._new_conv_partial()
            grad_weight = torch.empty_like(weight)
            grad_strides = grad_weight.stride()
            grad_bias = gradient_for(spatial.bias)
            self._conv_gradient(
                logits.grad, saved.planes, weight, weight.stride(), grad_planes, conv_partial
            )

        gates = saved.pooled, saved.gate, saved.planes, saved.logits
        inputs = *self._upstream(grad), x, *gates, grad_planes, logits.ties
        partial_sums = self._new_partial()
        partial_ties = self._new_partial()
        self._gate_gradient(*inputs, partial_sums, partial_ties)
        grad_pooled, grad_hidden, grad_logits, ties = self._mlp.backward(
            partial_sums, partial_ties, saved, channel
        )
        grad_x = None
        if needs_grad_x:
            grad_x = self._new_map()
            self._input_gradient(*inputs, grad_pooled, ties, grad_x)

        mlp_grads = list(map(gradient_for, channel.tensors))
        factors = saved.pooled, saved.active, grad_hidden, grad_logits, conv_partial
        self._weight_gradients(*factors, *mlp_grads, grad_weight, grad_strides, grad_bias)
        return [grad_x, *mlp_grads, *([grad_weight, grad_bias] if spatial else [])]
