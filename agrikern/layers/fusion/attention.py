"""The steps of the attention blocks and of SAC."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from agrikern.layers.fusion.conv_step import ConvStep, NormStep
from agrikern.layers.fusion.flow import Feature, Refusal, Step
from agrikern.layers.fusion.leaves import Chain
from agrikern.ops import (
    Activation,
    Atrous,
    ChannelGate,
    Norm,
    Pointwise,
    SpatialGate,
    cbam,
    pack_filter,
    switchable_atrous_conv,
)
from agrikern.ops.atrous.reference import standardize
from agrikern.ops.conv.arguments import POINTWISE, Filter, Geometry
from agrikern.ops.criss_cross import attend_projected


def _cast(fields: Any, dtype: torch.dtype) -> Any:
    """A named tuple of weights in `dtype`. Norms keep their own."""
    if isinstance(fields, Tensor):
        return fields.detach().to(dtype)
    if isinstance(fields, tuple) and not isinstance(fields, Norm):
        return type(fields)(*(_cast(field, dtype) for field in fields))
    return fields


@dataclass(slots=True)
class Gates(Step):
    channel: ChannelGate
    spatial: SpatialGate | None

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "cbam" if self.spatial else "se"

    def __call__(self, x: Feature) -> Feature:
        return x.with_map(cbam(x.map, self.channel, self.spatial))

    def frozen(self, dtype: torch.dtype) -> Step:
        return Gates(_cast(self.channel, dtype), _cast(self.spatial, dtype))


@dataclass(slots=True)
class CrissCross(Step):
    projection: ConvStep  # queries, keys and values as one GEMM
    depth: int
    gamma: Tensor
    recurrence: int
    kind = "criss_cross"

    @classmethod
    def of(cls, convs: Sequence[Any], gamma: Tensor, recurrence: int) -> "CrissCross":
        """From the query, key and value convs."""
        weights, biases = [conv.weight for conv in convs], [conv.bias for conv in convs]
        bias = None
        if any(b is not None for b in biases):
            bias = torch.cat(
                [
                    w.new_zeros(len(w)) if b is None else b
                    for w, b in zip(weights, biases, strict=True)
                ]
            )
        return cls(
            ConvStep(Filter(torch.cat(weights)), bias, POINTWISE),
            len(weights[0]),
            gamma,
            recurrence,
        )

    def __call__(self, x: Feature) -> Feature:
        for _ in range(self.recurrence):
            residual = x.map
            x = x.with_map(
                attend_projected(self.projection(x).map, self.depth, self.gamma, residual)
            )
        return x

    def frozen(self, dtype: torch.dtype) -> Step:
        return replace(
            self, projection=self.projection.frozen(dtype), gamma=_cast(self.gamma, dtype)
        )


@dataclass(slots=True)
class SwitchableAtrous(Step):
    weights: Atrous
    geometry: Geometry
    norm: Norm | None
    activation: Activation
    kind = "sac"

    @classmethod
    def of(
        cls, block: Any, weights: Sequence[Tensor], convs: Sequence[Any], tail: Step
    ) -> "SwitchableAtrous":
        """From the weight, its difference, γ and β; the pre-context, switch and post-context convs;
        and the norm and activation that follow."""
        finish = NormStep(None) if tail == Chain([]) else tail
        if not isinstance(finish, NormStep):
            raise Refusal("no kernel runs its norm and activation")
        weight, difference, gamma, beta = weights
        near = standardize(weight, gamma, beta).to(weight.dtype)
        contexts = (Pointwise(conv.weight, conv.bias) for conv in convs)
        geometry = Geometry.of(block.stride, block.padding, block.dilation, block.groups)
        return cls(
            Atrous(near, near + difference, *contexts), geometry, finish.norm, finish.activation
        )

    def __call__(self, x: Feature) -> Feature:
        options: Any = self.geometry._asdict()
        return x.with_map(
            switchable_atrous_conv(x.map, self.weights, self.norm, self.activation, **options)
        )

    def frozen(self, dtype: torch.dtype) -> Step:
        weights = _cast(self.weights, dtype)
        near, far = (pack_filter(weight, self.geometry.groups) for weight in weights[:2])
        return replace(self, weights=weights._replace(near=near, far=far))
