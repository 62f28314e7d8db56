"""Layers that join several maps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.ops import weighted_sum
from agrikern.ops.bifpn.reference import check_normalization, normalize


class Concat(Layer):
    """Concatenates a list. Inside a detector it writes nothing: the next conv reads the parts."""

    def __init__(self, dimension: int = 1) -> None:
        super().__init__()
        self.d = dimension

    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, self.d)


class _Weighted(Layer):
    """One learnt weight per input. `normalization` is one of those of `ops.weighted_sum`."""

    inputs: int

    def __init__(self, normalization: str) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.ones(self.inputs))
        self.normalization = check_normalization(normalization)
        self.epsilon = 1e-4

    def _scaled(self, maps: list[Tensor]) -> list[Tensor]:
        if len(maps) != self.inputs:
            raise ValueError(f"{type(self).__name__} takes {self.inputs} maps, got {len(maps)}")
        shares = normalize(self.w, self.normalization, self.epsilon)
        return [shares[i] * x for i, x in enumerate(maps)]


class BiFPN_Add2(_Weighted):
    """A 1×1 conv of SiLU(ŵ₀x₀ + ŵ₁x₁)."""

    inputs = 2

    def __init__(self, in_channels: int, out_channels: int, normalization: str = "linear") -> None:
        super().__init__(normalization)
        self.conv = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        first, *others = self._scaled(maps)
        return self.conv(F.silu(sum(others, first)))

    def _with_ops(self, maps: list[Tensor]) -> Tensor | None:
        if len(maps) != self.inputs:
            return None
        return self.conv(weighted_sum(maps, self.w, self.normalization, self.epsilon, "silu"))


class BiFPN_Add3(BiFPN_Add2):
    """The same for three maps."""

    inputs = 3


class BiFPN_Concat2(_Weighted):
    """ŵ₀x₀ ‖ ŵ₁x₁. Inside a detector it writes nothing: the next conv takes the weights."""

    inputs = 2

    def __init__(self, dimension: int = 1, normalization: str = "linear") -> None:
        super().__init__(normalization)
        self.d = dimension

    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(self._scaled(maps), self.d)


class BiFPN_Concat3(BiFPN_Concat2):
    """The same for three maps."""

    inputs = 3
