"""The steps of BiFPN's weighted junctions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from agrikern.layers.fusion.flow import Feature, Step
from agrikern.layers.fusion.wiring import concatenate
from agrikern.ops import Activation, Source, weighted_sum
from agrikern.ops.activation import IDENTITY
from agrikern.ops.bifpn.reference import normalize
from agrikern.runtime.maps import is_channels_last


@dataclass(slots=True)
class _Weighted(Step):
    weights: Tensor
    normalization: str
    eps: float

    def accepts(self, x: Feature) -> bool:
        return (
            x.is_list and len(x.items) == len(self.weights) and all(item.is_map for item in x.items)
        )


@dataclass(slots=True)
class WeightedSum(_Weighted):
    activation: Activation = IDENTITY
    kind = "bifpn_sum"

    def accepts(self, x: Feature) -> bool:
        """Not where the sum would broadcast or promote."""
        if not _Weighted.accepts(self, x):
            return False
        sources = [item.operand for item in x.items]
        return len({(s.tensor.dtype, s.tensor.shape[:2], s.size) for s in sources}) == 1

    def __call__(self, x: Feature) -> Feature:
        sources = [item.operand for item in x.items]
        y = weighted_sum(sources, self.weights, self.normalization, self.eps, self.activation)
        return x.with_map(y) if is_channels_last(y) or x.layout else x.with_value(y)


@dataclass(slots=True)
class WeightedConcat(_Weighted):
    """Gives each source its share as a scale, which the next conv takes into its weight."""

    shares: Sequence[Tensor] = ()  # once frozen
    kind = "bifpn_concat"
    pays_alone = False

    def __call__(self, x: Feature) -> Feature:
        def scaled(item: Feature, share: Tensor) -> Feature:
            return item.with_sources(
                [
                    Source(t, up, share if scale is None else scale * share)
                    for t, up, scale in item.sources
                ]
            )

        return concatenate(list(map(scaled, x.items, self.shares or self._shares())))

    def _shares(self) -> Sequence[Tensor]:
        return normalize(self.weights, self.normalization, self.eps).unbind()

    def frozen(self, dtype: torch.dtype) -> Step:
        return replace(self, shares=[share.to(dtype) for share in self._shares()])
