"""The nodes that have no kernel of ours. The fused ones are the Operations of `agrikern.ops`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.conv.arguments import Source
from agrikern.ops.conv.reference import join
from agrikern.ops.layout import channels_last, in_layout
from agrikern.ops.operation import Operation, Run
from agrikern.program.ir import Value, leaves
from agrikern.runtime.backend import is_plain, without_autocast
from agrikern.runtime.maps import is_map


class PyTorchNode(Operation):
    """A pure function that PyTorch runs, on maps in any layout."""


@dataclass
class Call(PyTorchNode):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    can_replay: bool = True

    def operands(self) -> tuple[Any, ...]:
        return self.arguments

    def reference(self, *operands: Any) -> Any:
        return self.function(*operands, **self.options)

    def plan(self) -> Run:
        return partial(self.function, **self.options)


def add_to_first(first: Tensor, second: Tensor) -> Tensor:
    """What `first += second` gives, in a tensor of its own."""
    return (first + second).to(first.dtype)


def add_to_second(first: Tensor, second: Tensor) -> Tensor:
    return add_to_first(second, first)


@dataclass
class Add(PyTorchNode):
    first: Any
    second: Any
    keeps_dtype: bool = False  # of the first, as `+=` does

    def operands(self) -> tuple[Any, ...]:
        return self.first, self.second

    def reference(self, first: Any, second: Any) -> Any:
        return add_to_first(first, second) if self.keeps_dtype else first + second


@dataclass
class Concat(PyTorchNode):
    """Along the channels. With one source, it is an upsample."""

    sources: Sequence[Source]

    def operands(self) -> tuple[Any, ...]:
        scales = [source.scale for source in self.sources if source.scale is not None]
        return *[source.tensor for source in self.sources], *scales

    def reference(self, *operands: Any) -> Tensor:
        scales = list(operands[len(self.sources) :])
        sources = [
            Source(x, upsample, None if scale is None else scales.pop(0))
            for x, (_, upsample, scale) in zip(operands, self.sources, strict=False)
        ]
        return join(sources)


@dataclass
class Split(PyTorchNode):
    """Along the channels, into so many chunks or into these sizes. The parts are views."""

    x: Any
    sizes: int | tuple[int, ...]

    def reference(self, x: Tensor) -> tuple[Tensor, ...]:
        if not isinstance(self.sizes, int):
            return x.split_with_sizes(self.sizes, 1)
        parts = x.chunk(self.sizes, 1)
        if len(parts) != self.sizes:
            raise RuntimeError(
                f"{x.shape[1]} channels give only {len(parts)} of {self.sizes} chunks, which an "
                "accelerated block cannot run: call agrikern.restore on it"
            )
        return parts


@dataclass
class ToChannelsLast(Operation):
    """Converts once what several kernels read."""

    x: Any

    def reference(self, x: Any) -> Any:
        return x

    def plan(self) -> Run | None:
        return channels_last if is_map(self.x) else None


@dataclass
class ToContiguous(PyTorchNode):
    """Gives other code a map in NCHW, as the plain model would."""

    x: Any

    def reference(self, x: Any) -> Any:
        if not is_plain(x):
            return x
        return in_layout(x, keep_channels_last=False) if is_map(x) else x.contiguous()


@dataclass
class InFloat32(Operation):
    """An op on fp32 operands that autocast must leave alone."""

    name = "conv"

    op: Any

    def operands(self) -> tuple[Any, ...]:
        return self.op.operands()

    def reference(self, *operands: Any) -> Any:
        return _without_autocast(self.op.reference, *operands)

    def check(self) -> None:
        _without_autocast(lambda *_: self.op.check(), *self.operands())

    def plan(self) -> Run | None:
        run = _without_autocast(lambda *_: self.op.plan(), *self.operands())
        return run and partial(_without_autocast, run)


def _without_autocast(run: Run, *operands: Any) -> Any:
    with without_autocast(operands[0]):
        return run(*operands)


@dataclass
class Opaque:
    """Code that gets real tensors in their original layout, and may keep or change them."""

    function: Value | Callable[..., Any]  # a module, or an op that changes or aliases its input
    arguments: tuple[Any, ...]  # each a Value, or a list of them
    reason: str = ""  # why a module is not fused
    is_observed: bool = False  # by hooks, which a replay would skip
    pure: Any = None  # for a write to its first argument: the op that gives what it would hold

    def operands(self) -> tuple[Any, ...]:
        return self.function, *leaves(self.arguments)


def is_fused(op: Any) -> bool:
    """Whether a kernel of ours stands behind this op."""
    return isinstance(op, Operation) and not isinstance(op, PyTorchNode | ToChannelsLast)


def to_float32(x: Tensor) -> Tensor:
    return x.to(torch.float32)
