"""At inference, sends a call like an earlier one straight to its kernels.

Python runs cold between two kernels, so the checks would cost a tenth of a small detector's time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from agrikern.ops import conv, depthwise, norm_act
from agrikern.ops.activation import Activation
from agrikern.ops.conv.arguments import Filter, Geometry, Source
from agrikern.ops.layout import channels_last
from agrikern.ops.norm import Norm, inference_epilogue
from agrikern.runtime import native
from agrikern.runtime.backend import current_backend, is_plain
from agrikern.runtime.maps import pixel_stride
from agrikern.runtime.native import Bound
from agrikern.runtime.op import Choice, is_recording, record_choices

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
        self.filter, self.geometry, self.live = filter_, geometry, live
        self.weights = [
            x for x in (filter_.weight, bias, *(norm.tensors if norm else ())) if x is not None
        ]
        # With both a bias and a norm, the epilogue is computed from them.
        is_fixed = norm is None or not (norm.uses_batch_statistics or bias is not None)
        self.epilogue = (
            inference_epilogue(bias, norm, activation)
            if is_fixed and all(map(is_plain, self.weights))
            else None
        )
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
        if (
            self.epilogue is None
            or torch.is_grad_enabled()
            or torch._C._is_any_autocast_enabled()
            or is_recording()
        ):
            return checked()
        maps, _, scales = zip(*sources, strict=True)
        constants = [x for x in (gate, *scales) if x is not None]
        if self.live and constants:  # they are made anew for each call
            return checked()
        key = (
            *(
                beside,
                native.forced_level(),
                current_backend(),
                torch._C._get_deterministic_algorithms(),
            ),
            *[(_form(x), upsample, id(scale)) for x, upsample, scale in sources],
            *(residual is None or _form(residual), id(gate)),
            *[(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in self.weights if self.live],
        )
        if known := self._known.get(key):
            return known[0](maps, residual) if known[0] else checked()

        with record_choices() as choices:
            y = checked()
        in_place = all(is_plain(x) and pixel_stride(x) for x in (*maps, residual) if x is not None)
        if len(self._known) >= MAX_KINDS:
            self._known = {}
        # The constants are kept, so that no other object gets their ids.
        self._known[key] = (
            self._bind(choices, sources, residual, gate, beside) if in_place else None,
            constants,
        )
        return y

    def _bind(
        self,
        choices: list[Choice],
        sources: Sequence[Source],
        residual: Tensor | None,
        gate: Tensor | None,
        beside: bool,
    ) -> Bound | None:
        """None unless the call was one of the three usual kinds, on its maps as they came."""
        assert self.epilogue is not None
        ran, epilogue, filter_ = (
            [choice[:2] for choice in choices],
            self.epilogue._replace(gate=gate),
            self.filter,
        )
        (x, upsample, scale), *others = sources
        read_in_place = [
            t for t in (*epilogue.tensors, filter_.weight if beside else None) if t is not None
        ]
        if self.live and not all(t.is_contiguous() and t.dtype is x.dtype for t in read_in_place):
            return None
        is_whole = not (others or upsample or scale is not None)

        if (
            beside
            and ran == [("depthwise", "cpu")]
            and not (self.live and x.dtype is not torch.float32)
        ):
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
