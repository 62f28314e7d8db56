"""The steps of the attention blocks and of SAC."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from agrikern.layers.fusion.conv_step import ConvStep, NormStep
from agrikern.layers.fusion.flow import Feature, Refusal, Step, snapshot
from agrikern.layers.fusion.leaves import Chain
from agrikern.ops import (
    Activation,
    Atrous,
    ChannelGate,
    Norm,
    Pointwise,
    SpatialGate,
    cbam,
    nam,
    pack_filter,
    simam,
    switchable_atrous_conv,
)
from agrikern.ops.atrous.reference import standardize
from agrikern.ops.attention import Absolute, Relative, self_attention
from agrikern.ops.conv.arguments import Geometry
from agrikern.ops.criss_cross import attend_projected
from agrikern.ops.norm_gate import gate_map, gate_table
from agrikern.ops.norm_gate.reference import weighted
from agrikern.ops.rebuild import rebuilding
from agrikern.runtime.backend import autocast_dtype
from agrikern.runtime.maps import widened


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
        return Gates(snapshot(self.channel, dtype), snapshot(self.spatial, dtype))


@dataclass(slots=True)
class Nam(Step):
    norm: Norm
    widens: bool = False  # under autocast, as the published block does
    table: Tensor | None = None  # once frozen
    kind = "nam"
    is_gate = True

    def __call__(self, x: Feature) -> Feature:
        if self.table is not None and self.gate() is not None and self.table.shape[1] > 1:
            return x.with_map(gate_map(x.map, self.table))
        widens = self.widens and autocast_dtype(x.map)
        with rebuilding(x.map):
            return x.with_map(nam(widened(x.map) if widens else x.map, self.norm))

    def accepts(self, x: Feature) -> bool:
        return x.is_map and not x.is_planar  # converting costs more than fusing saves

    def gate(self) -> Tensor | None:
        mean = self.norm.running_mean
        if (
            torch.is_grad_enabled()
            or self.norm.training
            or mean is None
            or (self.widens and autocast_dtype(mean))
        ):
            return None
        return gate_table(weighted(self.norm)) if self.table is None else self.table

    def frozen(self, dtype: torch.dtype) -> Step:
        return replace(self, table=self.gate())


@dataclass(slots=True)
class SimAttention(Step):
    regularizer: float
    widens: bool = False  # under CUDA's autocast, which sums in fp32
    kind = "simam"

    def __call__(self, x: Feature) -> Feature:
        widens = self.widens and x.map.is_cuda and autocast_dtype(x.map)
        return x.with_map(simam(widened(x.map) if widens else x.map, self.regularizer))

    def accepts(self, x: Feature) -> bool:
        return x.is_map and (torch.is_grad_enabled() or not x.is_planar)


@dataclass(slots=True)
class SelfAttention(Step):
    projection: ConvStep  # queries, keys and values as one GEMM
    heads: int
    scale: float
    position: Relative | Absolute | None
    size: tuple[int, ...] | None = None  # of the only map that it takes
    kind = "mhsa"

    def __call__(self, x: Feature) -> Feature:
        q, k, v = self.projection(x).map.chunk(3, 1)
        return x.with_map(self_attention(q, k, v, self.heads, self.scale, self.position))

    def accepts(self, x: Feature) -> bool:
        return x.is_map and self.size in (None, x.sources[0].size)

    def frozen(self, dtype: torch.dtype) -> Step:
        return replace(
            self, projection=self.projection.frozen(dtype), position=snapshot(self.position, dtype)
        )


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
        return cls(ConvStep.pointwise(*convs), len(convs[0].weight), gamma, recurrence)

    def __call__(self, x: Feature) -> Feature:
        for _ in range(self.recurrence):
            residual = x.map
            x = x.with_map(
                attend_projected(self.projection(x).map, self.depth, self.gamma, residual)
            )
        return x

    def frozen(self, dtype: torch.dtype) -> Step:
        return replace(
            self, projection=self.projection.frozen(dtype), gamma=snapshot(self.gamma, dtype)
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
        with rebuilding(x.map):
            y = switchable_atrous_conv(x.map, self.weights, self.norm, self.activation, **options)
        return x.with_map(y)

    def frozen(self, dtype: torch.dtype) -> Step:
        weights = snapshot(self.weights, dtype)
        near, far = (pack_filter(weight, self.geometry.groups) for weight in weights[:2])
        return replace(self, weights=weights._replace(near=near, far=far))
