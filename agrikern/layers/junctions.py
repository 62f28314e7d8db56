"""Layers that join several maps."""

import torch
from torch import Tensor

from agrikern.layers.fusion import Concatenate, Layer, Refusal, Step, fused


class Concat(Layer):
    """Concatenates a list. Inside a detector it writes nothing: the next conv reads the parts."""

    def __init__(self, dimension: int = 1) -> None:
        super().__init__()
        self.d = dimension

    def _step(self) -> Step:
        if self.d != 1:
            raise Refusal("it does not join channels")
        return Concatenate()

    @fused(_step)
    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, self.d)
