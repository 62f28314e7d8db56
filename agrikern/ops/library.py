"""Registers an Operation with `torch.library`, so that `torch.compile` keeps its kernels.

Eager calls skip the dispatcher, and exporters see the reference. The registered ops run the
Operation as an eager call does. They are functional: the graph copies new statistics back.
"""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from agrikern.ops.flattening import Flat, unflatten
from agrikern.ops.layout import channels_last, in_layout
from agrikern.ops.operation import Operation
from agrikern.ops.tape import Tape, take_tape
from agrikern.runtime.backend import autocast_dtype
from agrikern.runtime.maps import cast, storage_address

Declaration = TypeVar("Declaration", bound=type[Operation])

SETTINGS = "bool[] needs, Scalar[] numbers, str form, ScalarType? autocast, bool is_last"
# The results are y, the tape's token and the new statistics.
FORWARD = f"(Tensor[] tensors, Tensor[] statistics, {SETTINGS}) -> Tensor[]"
# The results are the gradients that `needs` asks for.
BACKWARD = f"(Tensor grad, Tensor token, Tensor[] tensors, {SETTINGS}) -> Tensor[]"
# A tape holds memory that Inductor's CUDA graphs do not know of.
TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)

_result_dtypes: dict[tuple[Any, ...], torch.dtype] = {}


def compilable(cls: Declaration) -> Declaration:
    """Makes `agrikern::<class_name>` and its `_backward`, for a dataclass whose result is a map.

    The class's `check` must reject all that its kernels cannot be given. Its Function may
    keep an operand in any way, but a view of one only through `save_for_backward`.
    """
    name = re.sub(r"\B(?=[A-Z][a-z])", "_", cls.__name__.lstrip("_")).lower()
    define = partial(torch.library.custom_op, mutates_args=(), tags=TAGS)
    forward: Any = define(f"agrikern::{name}", _forward, schema=FORWARD)
    backward: Any = define(f"agrikern::{name}_backward", _backward, schema=BACKWARD)
    forward.register_fake(_fake_forward)
    backward.register_fake(_fake_backward)
    forward.register_autograd(partial(_differentiate, backward), setup_context=_save)
    op = getattr(torch.ops.agrikern, name).default

    def compiled(self: Operation) -> Tensor:
        flat = Flat(self)
        if not flat.is_whole or self.fallback_reason():
            return self.reference(*self.operands())
        y, _, *updated = op(*arguments(self, flat))
        for statistic, value in zip(flat.statistics, updated):  # noqa: B905 (Dynamo)
            statistic.copy_(value.detach())
        return y

    cls.compiled = compiled  # type: ignore[method-assign]
    return cls


def arguments(operation: Operation, flat: Flat) -> tuple[Any, ...]:
    """Of the registered op."""
    settings = Settings(
        needs=[torch.is_grad_enabled() and x.requires_grad for x in flat.tensors],
        numbers=flat.numbers,
        form=" ".join(flat.words),
        autocast=autocast_dtype(flat.tensors[0]),
        is_last=True if operation.keeps_channels_last() else False,  # noqa: SIM210 (a SymBool)
    )
    return flat.tensors, flat.statistics, *settings


class Settings(NamedTuple):
    needs: Sequence[bool]  # whether each tensor needs a gradient
    numbers: Sequence[float]
    form: str
    autocast: torch.dtype | None  # a compiled graph runs with autocast off
    is_last: bool  # whether the result is channels-last

    def autocasting(self, device: torch.device) -> AbstractContextManager[object]:
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(device.type, self.autocast, cache_enabled=False)

    def reference(self, tensors: Sequence[Tensor]) -> Tensor:
        """For the shape and the dtype of the result."""
        operation = unflatten(self.form, tensors, (), self.numbers)
        with torch.no_grad(), self.autocasting(tensors[0].device):
            y = operation.reference(*operation.operands())
        _result_dtypes[self._dtype_key(tensors)] = y.dtype
        return y

    def run(self, tensors: Sequence[Tensor], statistics: Sequence[Tensor] = ()) -> Tensor:
        """The result as the compiler was told it would be: a kernel may keep a narrower dtype."""
        operation = unflatten(self.form, tensors, statistics, self.numbers)
        with self.autocasting(tensors[0].device):
            try:
                operation.check()
            except (TypeError, ValueError):  # such as maps that broadcast
                planned = None
            else:
                planned = operation.plan()
            y = (planned or operation.reference)(*operation.operands())
        dtype = _result_dtypes.get(self._dtype_key(tensors)) or self.reference(tensors).dtype
        return _in_layout(cast(y, dtype), self.is_last)

    def _dtype_key(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        kinds = [(x.dtype, x.ndim) for x in tensors]
        return self.form, self.autocast, tensors[0].device.type, *kinds


def _forward(tensors: list[Tensor], statistics: list[Tensor], *rest: Any) -> list[Tensor]:
    settings = Settings(*rest)
    updated = [x.clone() for x in statistics]
    token = tensors[0].new_zeros(1, dtype=torch.uint8)
    if any(settings.needs):
        tape = Tape(tensors, settings.needs)
        y = tape.record(partial(settings.run, statistics=updated))
        tape.keep_with(token)
    else:
        with torch.no_grad():
            y = settings.run(tensors, updated)
    return [_as_promised(y, settings.is_last, set(map(storage_address, tensors))), token, *updated]


def _fake_forward(tensors: list[Tensor], statistics: list[Tensor], *rest: Any) -> list[Tensor]:
    settings = Settings(*rest)
    y = _empty(settings.reference(tensors), settings.is_last)
    return [y, y.new_empty(1, dtype=torch.uint8), *map(torch.empty_like, statistics)]


def _backward(grad: Tensor, token: Tensor, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    settings = Settings(*rest)
    tape = take_tape(token)
    if tape is None or not tape.fits(tensors, settings.needs):
        tape = Tape(tensors, settings.needs)
        tape.record(settings.run)
    taken = set(map(storage_address, (grad, *tensors)))
    needed = [x for x, need in zip(tensors, settings.needs, strict=True) if need]
    return [
        _as_promised(_in_layout(found, _is_last(x)), _is_last(x), taken)
        for x, found in zip(needed, tape.gradients(grad, tensors), strict=True)
    ]


def _fake_backward(grad: Tensor, token: Tensor, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    needs = Settings(*rest).needs
    return [_empty(x, _is_last(x)) for x, need in zip(tensors, needs, strict=True) if need]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, statistics, *rest = inputs
    ctx.save_for_backward(output[1], *tensors)
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = Settings(*rest)
    ctx.statistic_count = len(statistics)


def _differentiate(backward: Any, ctx: Any, grads: Sequence[Tensor]) -> tuple[Any, ...]:
    token, *tensors = ctx.saved_tensors
    settings = ctx.settings._replace(needs=list(ctx.needs_input_grad[0]))
    found = iter(backward(grads[0], token, tensors, *settings))
    grad_tensors = [next(found) if need else None for need in settings.needs]
    # Autograd takes an empty list for one of tensors.
    grad_settings: list[Any] = [[] if setting == [] else None for setting in settings]
    return grad_tensors, [None] * ctx.statistic_count, *grad_settings


def _is_last(x: Tensor) -> bool:
    """The layout of its gradient."""
    return x.ndim == 4 and bool(x.stride(1) == 1)


def _empty(like: Tensor, is_last: bool, device: str | None = None) -> Tensor:
    layout = torch.channels_last if is_last else torch.contiguous_format
    return torch.empty(
        like.shape, dtype=like.dtype, device=device or like.device, memory_format=layout
    )


def _in_layout(x: Tensor, is_last: bool) -> Tensor:
    if is_last:
        return channels_last(x).contiguous(memory_format=torch.channels_last)
    return in_layout(x, keep_channels_last=False) if x.ndim == 4 else x.contiguous()


def _as_promised(x: Tensor, is_last: bool, taken: set[int]) -> Tensor:
    """A dense tensor with the fake one's strides, at the start of memory that is not `taken`."""
    if x.storage_offset() or storage_address(x) in taken:
        x = x.clone()
    taken.add(storage_address(x))
    strides = _empty(x, is_last, device="meta").stride()
    return x if x.stride() == strides else x.as_strided(x.shape, strides)
