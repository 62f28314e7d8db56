"""The layer loop of the hosts' convention, which keeps maps channels-last from end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from agrikern.layers.fusion.flow import Feature, Step
from agrikern.layers.fusion.leaves import chain

Route = int | list[int]


def route(sources: int | Sequence[int], index: int) -> Route:
    """A layer's `f` as absolute rows. Row −1 is the image."""
    if isinstance(sources, int):
        return sources + index if sources < 0 else sources
    return [source + index if source < 0 else source for source in sources]


@dataclass(slots=True)
class LayerLoop(Step):
    steps: Sequence[Step]
    routes: Sequence[Route]
    kind = "layer_loop"

    @classmethod
    def of(cls, model: Any) -> "LayerLoop":
        routes = [route(layer.f, index) for index, layer in enumerate(model.model)]
        return cls([chain(layer) for layer in model.model], routes)

    def __call__(self, x: Feature) -> Feature:
        reads = [[rows] if isinstance(rows, int) else rows for rows in self.routes]
        last_reader = {row: index for index, rows in enumerate(reads) for row in rows}
        alive = {-1: x}
        for index, (step, rows) in enumerate(zip(self.steps, self.routes, strict=True)):
            x = alive[rows] if isinstance(rows, int) else x.with_value([alive[row] for row in rows])
            for row in reads[index]:
                if last_reader[row] == index:
                    alive.pop(row, None)
            x = alive[index] = step(x)
        return x

    def parts(self) -> Sequence[Step]:
        return self.steps

    def frozen(self, dtype: torch.dtype) -> Step:
        return LayerLoop([step.frozen(dtype) for step in self.steps], self.routes)
