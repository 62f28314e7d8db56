"""Sends a call like an earlier one straight to its kernels.

Python runs cold between two kernels, so the checks would cost a tenth of a small detector's time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from agrikern.ops import conv, depthwise, norm_act
from agrikern.ops.activation import Activation
from agrikern.ops.conv.arguments import Filter, Geometry, Source
from agrikern.ops.dispatch import is_recording, record_choices
from agrikern.ops.layout import channels_last
from agrikern.ops.norm import Norm, inference_epilogue
from agrikern.ops.rebuild import rebuilding
from agrikern.runtime import native
from agrikern.runtime.backend import (
    autocast_dtype,
    current_backend,
    is_plain,
    needs_graph,
    side_for,
)
from agrikern.runtime.maps import cast, pixel_stride
from agrikern.runtime.native import Bound

Ran = list[tuple[str, str]]  # the op and the side of each choice
MAX_KINDS = 16  # of calls that one conv remembers


def _form(x: Tensor) -> tuple[Any, ...]:
    return is_plain(x) and x.device, x.shape, x.stride(), x.dtype


class Repeats:
    """The calls of one conv. Live weights are read in place, so their addresses are in the key."""

    def __init__(
        self,
        filter_: Filter,
        bias: Tensor | None,
        geometry: Geometry,
        norm: Norm | None,
        activation: Activation,
        live: bool,
    ) -> None:
        self.filter, self.bias, self.geometry = filter_, bias, geometry
        self.norm, self.activation, self.live = norm, activation, live
        self.weights = [
            x for x in (filter_.weight, bias, *(norm.tensors if norm else ())) if x is not None
        ]
        self.has_plain_weights = all(map(is_plain, self.weights))
        self._known: dict[Any, tuple[Bound | None, Any]] = {}

    def run(
        self,
        sources: Sequence[Source],
        residual: Tensor | None,
        gate: Tensor | None,
        checked: Callable[[], Tensor],
        beside: bool = False,
    ) -> Tensor:
        """Runs `checked` the first time, and then its kernels alone. `beside` is Ghost's concat."""
        maps, _, scales = zip(*sources, strict=True)
        constants = [x for x in (gate, *scales) if x is not None]
        # A live step's constants are made anew for each call.
        if not self.has_plain_weights or is_recording() or (self.live and constants):
            return checked()
        trains = needs_graph(*self.weights, *maps, residual)
        key = (
            *(trains, beside, native.forced_level(), current_backend(), autocast_dtype(maps[0])),
            torch._C._get_deterministic_algorithms(),
            *[(_form(x), upsample, id(scale)) for x, upsample, scale in sources],
            *(residual is None or _form(residual), id(gate)),
            *[(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in self.weights if self.live],
        )
        if known := self._known.get(key):
            return known[0](maps, residual) if known[0] else checked()

        with record_choices() as choices:
            y = checked()
        ran, bound = [choice[:2] for choice in choices], None
        read = [x for x in (*maps, residual) if x is not None]
        if all(is_plain(x) and pixel_stride(x) and x.dtype is y.dtype for x in read):
            if not trains:
                bound = self._bind(ran, sources, residual, gate, beside)
            elif not constants:
                bound = self._bind_training(ran, sources)
        if len(self._known) >= MAX_KINDS:
            self._known = {}
        # The constants are kept, so that no other object gets their ids.
        self._known[key] = bound, constants
        return y

    def _bind_training(self, ran: Ran, sources: Sequence[Source]) -> Bound | None:
        """None unless the call was one conv and one norm, on its maps as they came."""
        weight, bias, geometry = self.filter.weight, self.bias, self.geometry
        norm, activation, upsampled = self.norm, self.activation, [s.upsample for s in sources]
        if [op for op, _ in ran] != ["conv", "norm_act"] or ran[1][1] == "reference":
            return None
        if upsampled != [False] and not geometry.is_pointwise(weight):
            return None
        kernels = None if ran[0][1] == "reference" else conv.OP.side(ran[0][1])
        norm_kernels, dtype = norm_act.OP.side(ran[1][1]), sources[0].tensor.dtype

        def train(maps: Sequence[Tensor], residual: Tensor | None) -> Tensor:
            with rebuilding(maps[-1]):
                inputs = list(map(Source, maps, upsampled))
                z = conv.differentiable(kernels, inputs, cast(weight, dtype), bias, geometry)
                return norm_act.train(norm_kernels, channels_last(z), norm, activation, residual)

        return train

    def _bind(
        self,
        ran: Ran,
        sources: Sequence[Source],
        residual: Tensor | None,
        gate: Tensor | None,
        beside: bool,
    ) -> Bound | None:
        """None unless the call was one of the three usual kinds, on its maps as they came."""
        norm, filter_ = self.norm, self.filter
        # With both a bias and a norm, the epilogue is computed from them.
        if norm and (norm.uses_batch_statistics or self.bias is not None):
            return None
        epilogue = inference_epilogue(self.bias, norm, self.activation)._replace(gate=gate)
        (x, upsample, scale), *others = sources
        if filter_.weight.dtype is not x.dtype:  # autocast converts it for each call
            return None
        read_in_place = [
            t for t in (*epilogue.tensors, filter_.weight if beside else None) if t is not None
        ]
        # Of a live weight that is strided, or on the CPU not fp32, a kernel would bind a copy.
        is_copied = not all(t.is_contiguous() for t in read_in_place) or (
            side_for(x) == "cpu" and any(t.dtype is not torch.float32 for t in self.weights)
        )
        if self.live and is_copied:
            return None
        is_whole = not (others or upsample or scale is not None)

        if beside and ran == [("depthwise", "cpu")]:
            return depthwise.OP.side("cpu").bind(x, filter_.weight, epilogue, residual)
        if ran == [("conv", "cpu")] and (is_whole or self.geometry.is_pointwise(filter_.weight)):
            if any(source.scale is not None for source in sources):
                filter_ = conv.pack_filter(conv.scale_columns(filter_.weight, sources))
            return conv.OP.side("cpu").bind(sources, filter_, self.geometry, epilogue, residual)
        if ran == [("conv", "reference"), ("norm_act", "gpu")] and is_whole:
            finish, (stride, padding, dilation, groups) = (
                norm_act.OP.side("gpu").bind(epilogue),
                self.geometry,
            )

            def with_cudnn(maps: Sequence[Tensor], residual: Tensor | None) -> Tensor:
                z = channels_last(
                    torch.conv2d(maps[0], filter_.weight, None, stride, padding, dilation, groups)
                )
                return finish(z, residual, z)

            return with_cudnn
        return None
