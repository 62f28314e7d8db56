"""The layer loop of the hosts' convention, which keeps maps channels-last from end to end."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from agrikern.layers.fusion.flow import Feature, Pointing, Step
from agrikern.layers.fusion.leaves import chain, run_in_series

Route = int | tuple[int, ...]


def route(sources: int | Sequence[int], index: int) -> Route:
    """A layer's `f` as absolute rows. Row −1 is the image."""
    if isinstance(sources, int):
        return sources + index if sources < 0 else sources
    return tuple(source + index if source < 0 else source for source in sources)


@functools.lru_cache
def _runs(routes: tuple[Route, ...]) -> list[tuple[int, int, Route, list[int]]]:
    """Rows [first, end) that feed only each other, what they read, and what nothing reads later."""
    reads = [(rows,) if isinstance(rows, int) else rows for rows in routes]
    last_reader = {row: index for index, rows in enumerate(reads) for row in rows}
    starts = [
        i for i, rows in enumerate(routes) if i == 0 or rows != i - 1 or last_reader[i - 1] > i
    ]
    return [
        (first, end, routes[first], [row for row in set(reads[first]) if last_reader[row] == first])
        for first, end in pairwise([*starts, len(routes)])
    ]


@dataclass(slots=True)
class LayerLoop(Pointing):
    steps: Sequence[Step]
    routes: Sequence[Route]
    kind = "layer_loop"

    @classmethod
    def of(cls, model: Any) -> "LayerLoop":
        routes = [route(layer.f, index) for index, layer in enumerate(model.model)]
        return cls([chain(layer) for layer in model.model], routes)

    def __call__(self, x: Feature) -> Feature:
        alive = {-1: x}
        for first, end, rows, dying in _runs(tuple(self.routes)):
            x = alive[rows] if isinstance(rows, int) else x.with_value([alive[row] for row in rows])
            for row in dying:
                del alive[row]
            x = alive[end - 1] = run_in_series(self.steps[first:end], x)
        return x

    def parts(self) -> Sequence[Step]:
        return self.steps

    def frozen(self, dtype: torch.dtype) -> Step:
        return type(self)([step.frozen(dtype) for step in self.steps], self.routes)


class Graph(LayerLoop):
    """The same routing inside one block."""

    kind = "graph"
