"""Steps that split and join: concatenations, sums and pooling pyramids."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from agrikern.layers.fusion.conv_step import merge
from agrikern.layers.fusion.flow import Feature, Pointing, Refusal, Step
from agrikern.layers.fusion.leaves import Chain, SameSizePool, chain
from agrikern.ops import Source, pyramid_pool


def concatenate(parts: Sequence[Feature]) -> Feature:
    """Along dimension 1. Maps are only listed, for the next conv to read in place."""
    if all(part.is_map for part in parts):
        sources = [source for part in parts for source in part.sources]
        if len({(s.tensor.dtype, len(s.tensor), s.size) for s in sources}) == 1:
            return parts[0].with_sources(sources)
    return parts[0].with_value(torch.cat([part.plain() for part in parts], 1))


class Concatenate(Pointing):
    """Of a list that the block is given."""

    kind = "concat"
    pays_alone = False

    def __call__(self, x: Feature) -> Feature:
        return concatenate(x.items)

    def accepts(self, x: Feature) -> bool:
        return x.is_list


class Add(Pointing):
    """Of a list of two."""

    def __call__(self, x: Feature) -> Feature:
        first, second = x.items
        return chain().plus(second, first)

    def accepts(self, x: Feature) -> bool:
        return x.is_list


@dataclass(slots=True)
class Split(Pointing):
    """Along dimension 1, into so many chunks or into these sizes. Kernels read a slice in place."""

    sizes: int | tuple[int, ...]

    def __call__(self, x: Feature) -> Feature:
        whole, wrap = (x.map, x.with_map) if x.is_map else (x.plain(), x.with_value)
        parts = (
            whole.chunk(self.sizes, 1)
            if isinstance(self.sizes, int)
            else whole.split(self.sizes, 1)
        )
        return x.with_value(list(map(wrap, parts)))


@dataclass(slots=True)
class Part(Pointing):
    index: int

    def __call__(self, x: Feature) -> Feature:
        return x.items[self.index]


@dataclass(slots=True)
class Branches(Pointing):
    """Runs each step on the input, and concatenates. `order` lists the steps as they are joined."""

    steps: Sequence[Step]
    order: Sequence[int] = ()

    @property
    def kind(self) -> str:  # type: ignore[override]
        if any(isinstance(step, Pyramid) for step in self.walk()):
            return "csp_pyramid"
        return "ghost" if self._keeps_input else "csp"

    @property
    def _keeps_input(self) -> bool:
        """Whether it is x ‖ step(x), as in a Ghost conv."""
        return len(self.steps) == 2 and self.steps[0] == Chain([]) and list(self.order) != [1, 0]

    def __call__(self, x: Feature) -> Feature:
        if self._keeps_input and (y := self.steps[1].beside(x, None)):
            return y
        parts = [step(x) for step in self.steps]
        return concatenate([parts[i] for i in self.order] if self.order else parts)

    def plus(self, x: Feature, residual: Feature) -> Feature:
        y = self.steps[1].beside(x, residual) if self._keeps_input else None
        return y or Step.plus(self, x, residual)

    def parts(self) -> Sequence[Step]:
        return self.steps

    def frozen(self, dtype: torch.dtype) -> Step:
        return Branches([step.frozen(dtype) for step in self.steps], self.order)


@dataclass(slots=True)
class Sum(Pointing):
    """Runs each step on the input, and adds. Each takes the total so far as its residual."""

    steps: Sequence[Step]

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "residual" if Chain([]) in self.steps else "branch_sum"

    def __call__(self, x: Feature) -> Feature:
        first, *others = sorted(
            self.steps, key=lambda step: step != Chain([])
        )  # the input itself goes first
        total = first(x)
        for step in others:
            total = step.plus(x, total)
        return total

    def parts(self) -> Sequence[Step]:
        return self.steps

    def frozen(self, dtype: torch.dtype) -> Step:
        merged = merge(list(self.steps))
        return merged.frozen(dtype) if merged else Sum([step.frozen(dtype) for step in self.steps])


@dataclass(slots=True)
class Pyramid(Pointing):
    """The input beside its stride-1 max pools."""

    sizes: Sequence[int]
    cascade: bool
    kind = "pyramid"

    @classmethod
    def of(cls, pools: Sequence[nn.Module], cascade: bool) -> "Pyramid":
        steps = [step for pool in pools if isinstance(step := chain(pool), SameSizePool)]
        if len(steps) < len(pools):
            raise Refusal("a pool has hooks, or is no stride-1 MaxPool2d that keeps the size")
        return cls([step.size for step in steps], cascade)

    def __call__(self, x: Feature) -> Feature:
        return x.with_sources(
            [Source(x.map), Source(pyramid_pool(x.map, self.sizes, self.cascade))]
        )
