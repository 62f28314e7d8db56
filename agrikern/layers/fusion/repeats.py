"""Lets a frozen step send a call like an earlier one straight to its CPU kernel.

Python runs cold between two kernels, so the checks would cost a tenth of a small detector's time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from agrikern.ops import Source
from agrikern.runtime import native
from agrikern.runtime.backend import current_backend, is_plain
from agrikern.runtime.maps import pixel_stride
from agrikern.runtime.op import Choice, is_recording, record_choices

MAX_KINDS = 16  # of calls that one step remembers


def _form(x: Tensor) -> tuple[Any, ...]:
    return is_plain(x) and x.is_cpu, x.shape, x.stride(), x.dtype


class Repeats:
    def __init__(self) -> None:
        self._known: dict[Any, tuple[native.Bound | None, Any]] = {}

    def run(
        self,
        op: str,
        sources: Sequence[Source],
        residual: Tensor | None,
        gate: Tensor | None,
        checked: Callable[[], Tensor],
        bind: Callable[[], native.Bound | None],
    ) -> Tensor:
        """Runs `checked` the first time, and afterwards what `bind` gave, if that is the same."""
        maps = [source[0] for source in sources]
        if (
            not maps[0].is_cpu
            or torch.is_grad_enabled()
            or torch._C._is_any_autocast_enabled()
            or is_recording()
        ):
            return checked()
        forms = [(_form(x), upsample, id(scale)) for x, upsample, scale in sources]
        key = (
            op,
            native.forced_level(),
            current_backend(),
            residual is None or _form(residual),
            id(gate),
            *forms,
        )
        if known := self._known.get(key):
            return known[0](maps, residual) if known[0] else checked()

        with record_choices() as choices:
            y = checked()
        in_place = all(is_plain(x) and pixel_stride(x) for x in (*maps, residual) if x is not None)
        if len(self._known) >= MAX_KINDS:
            self._known = {}
        # The constants are kept, so that no other object gets their ids.
        constants = gate, [source.scale for source in sources]
        self._known[key] = (
            bind() if in_place and choices == [Choice(op, "cpu")] else None,
            constants,
        )
        return y
