"""What passes between the steps of a fused forward."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.ops.conv.arguments import Source
from agrikern.ops.conv.reference import join
from agrikern.ops.layout import channels_last, conversion_loses, in_layout
from agrikern.ops.norm import Norm
from agrikern.ops.rebuild import withdraw


class Refusal(Exception):
    """A block runs as plain PyTorch, for this reason."""


def is_map(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point()


def is_observed(module: Any) -> bool:
    """Whether calling a module does more than run its class's forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or type(module).__call__ is not nn.Module.__call__
    )


def check_unobserved(block: nn.Module) -> None:
    """For a step that calls none of a block's descendants, so that none may have hooks."""
    for child in block._modules.values():
        if child is not None:
            if is_observed(child) or "parametrizations" in child._modules:
                raise Refusal("one of its parts has hooks or a parametrisation")
            check_unobserved(child)


def check_stock(block: nn.Module) -> None:
    """For a layer of ours that reads its descendants' weights: none may be replaced or watched."""
    for child in block._modules.values():
        if child is not None:
            cls = type(child)
            known = (
                cls
                if cls.__module__.startswith("agrikern.")
                else getattr(nn, cls.__name__, type(None))
            )
            if not is_stock(child, known):
                raise Refusal(f"its {type(child).__name__} has hooks or a forward of its own")
            check_stock(child)


def is_stock(module: Any, kind: type) -> bool:
    """Whether a module is exactly this torch.nn class, so that a kernel may stand in for it."""
    return type(module) is kind and not is_observed(module) and "forward" not in module.__dict__


class Feature:
    """A value between steps: what plain code gave, or channels-last sources not yet joined.

    `layout` is True where the unaccelerated model would hold it channels-last. Every reader shares
    the one Feature, so a block that changes its input in place is seen by the later ones.
    """

    __slots__ = ("_sources", "_value", "layout")

    def __init__(self, layout: bool, value: Any = None, sources: Sequence[Source] = ()) -> None:
        self.layout, self._value, self._sources = layout, value, sources

    def with_value(self, value: Any) -> "Feature":
        return Feature(self.layout, value)

    def with_map(self, x: Tensor) -> "Feature":
        return Feature(self.layout, sources=(Source(x),))

    def with_sources(self, sources: Sequence[Source]) -> "Feature":
        return Feature(self.layout, sources=sources)

    @property
    def is_map(self) -> bool:
        return bool(self._sources) or is_map(self._value)

    @property
    def is_planar(self) -> bool:
        """Whether it is an NCHW tensor that no step has converted yet."""
        return not self._sources and conversion_loses(self._value) is not None

    @property
    def is_list(self) -> bool:
        return isinstance(self._value, list | tuple) and len(self._value) > 0

    @property
    def sources(self) -> Sequence[Source]:
        if not self._sources:
            value = self._value
            self._sources = (Source(channels_last(value) if is_map(value) else value),)
        return self._sources

    @property
    def map(self) -> Tensor:
        """As one channels-last tensor."""
        sources = self.sources
        if len(sources) > 1 or sources[0].upsample or sources[0].scale is not None:
            self._sources = sources = (Source(channels_last(join(sources))),)
        return sources[0].tensor

    @property
    def operand(self) -> Source:
        """As one source without a scale, in whatever layout it has now."""
        if not self._sources:
            return Source(self._value)
        first, *others = self._sources
        return Source(self.map) if others or first.scale is not None else first

    @property
    def items(self) -> "list[Feature]":
        """The members of a list."""
        return [x if isinstance(x, Feature) else self.with_value(x) for x in self._value]

    def plain(self) -> Any:
        """As plain code expects it. That code may change it, so the sources are dropped."""
        if self._value is None and self._sources:
            withdraw(self.map)
            self._value = in_layout(self.map, self.layout)
        elif isinstance(self._value, list) and any(isinstance(x, Feature) for x in self._value):
            self._value = [x.plain() for x in self.items]
        self._sources = ()
        return self._value


class Step:
    """One part of a fused forward."""

    kind = ""  # what `explain` calls a block that is this step
    pays_alone = True  # False if it only gains by leaving work to the next step

    def __call__(self, x: Feature) -> Feature:
        raise NotImplementedError

    def plus(self, x: Feature, residual: Feature) -> Feature:
        """self(x) + residual. A step with an epilogue adds it there."""
        y = self(x)
        if y.is_map and residual.is_map:
            return y.with_map(residual.map + y.map)
        return y.with_value(residual.plain() + y.plain())

    def beside(self, x: Feature, residual: Feature | None) -> Feature | None:
        """(x ‖ self(x)) + residual in one pass, or None if this step cannot do that."""
        return None

    def then(self, x: Feature, following: "Step") -> Feature:
        """following(self(x)), where that step is a gate. A step with an epilogue does it there."""
        return following(self(x))

    @property
    def is_gate(self) -> bool:
        return False

    def gate(self) -> Tensor | None:
        """A gate's table for an epilogue, unless it needs gradients or batch statistics."""
        return None

    def scaled(self, scale: Tensor) -> "Step | None":
        """This step with one factor per output channel in its weights, if they can take it."""
        return None

    def accepts(self, x: Feature) -> bool:
        return x.is_map

    def parts(self) -> "Sequence[Step]":
        return ()

    def walk(self) -> "Iterator[Step]":
        yield self
        for part in self.parts():
            yield from part.walk()

    def frozen(self, dtype: torch.dtype) -> "Step":
        """The same step for weights that will not change again, and inputs of `dtype`."""
        return self


class Pointing(Step):
    """A step that `chain` makes of a block's own tensors, with nothing computed from them."""

    def keep(self) -> None:
        """Tells it that it will be called again."""


def snapshot(weights: Any, dtype: torch.dtype) -> Any:
    """A tensor or a named tuple of them in `dtype`, for a frozen step. Norms keep their own."""
    if isinstance(weights, Tensor):
        return weights.detach().to(dtype)
    if isinstance(weights, tuple) and not isinstance(weights, Norm):
        return type(weights)(*(snapshot(field, dtype) for field in weights))
    return weights


@dataclass(slots=True)
class Named(Step):
    """A composite step under the name that `explain` gives its block."""

    step: Step
    kind: str = ""

    def __call__(self, x: Feature) -> Feature:
        return self.step(x)

    def parts(self) -> Sequence[Step]:
        return (self.step,)

    def frozen(self, dtype: torch.dtype) -> Step:
        return Named(self.step.frozen(dtype), self.kind)
