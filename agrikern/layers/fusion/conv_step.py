"""The steps with an epilogue: conv-BN-activation, and BN-activation alone."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.layers.fusion.flow import Feature, Pointing, Step, is_stock
from agrikern.ops import Activation, Norm, batch_norm_act, depthwise_bn_act, pack_filter
from agrikern.ops.activation import IDENTITY
from agrikern.ops.conv import convolve, phases
from agrikern.ops.conv.arguments import POINTWISE, Filter, Geometry, output_shape
from agrikern.ops.conv.repeats import Repeats
from agrikern.ops.rebuild import rebuilding
from agrikern.runtime.backend import autocast_dtype

_geometry = functools.lru_cache(Geometry.of)


@dataclass(slots=True)
class NormStep(Pointing):
    norm: Norm | None
    activation: Activation = IDENTITY
    kind = "norm"

    def finished_by(self, norm: Norm | None, activation: Activation) -> "NormStep":
        return NormStep(norm, activation)

    def __call__(self, x: Feature) -> Feature:
        with rebuilding(x.map):
            return x.with_map(batch_norm_act(x.map, self.norm, self.activation))

    def plus(self, x: Feature, residual: Feature) -> Feature:
        if not _fits(residual, x.map.shape, x.map.dtype):
            return Step.plus(self, x, residual)
        return x.with_map(batch_norm_act(x.map, self.norm, self.activation, residual.map))


@dataclass(slots=True)
class ConvStep(Pointing):
    filter: Filter
    bias: Tensor | None
    geometry: Geometry
    norm: Norm | None = None
    activation: Activation = IDENTITY
    repeats: Repeats | None = field(default=None, compare=False)  # once it is kept
    kind = "conv"

    @classmethod
    def of(cls, conv: Any) -> "ConvStep | None":
        if not is_stock(conv, nn.Conv2d):
            return None
        if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            return None
        geometry = _geometry(
            tuple(conv.stride), tuple(conv.padding), tuple(conv.dilation), conv.groups
        )
        return cls(Filter(conv.weight), conv.bias, geometry)

    @classmethod
    def pointwise(cls, *layers: Any) -> "ConvStep":
        """Linears or 1×1 convs of one input, side by side as one GEMM."""
        weights = [layer.weight.view(*layer.weight.shape[:2], 1, 1) for layer in layers]
        if len(layers) == 1:
            return cls(Filter(weights[0]), layers[0].bias, POINTWISE)
        biases = [
            layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
            for layer in layers
        ]
        return cls(Filter(torch.cat(weights)), torch.cat(biases), POINTWISE)

    def finished_by(self, norm: Norm | None, activation: Activation) -> "ConvStep":
        step = ConvStep(self.filter, self.bias, self.geometry, norm, activation)
        if self.repeats:
            step.keep(self.repeats.live)
        return step

    def __call__(self, x: Feature) -> Feature:
        return self._run(x, None)

    def plus(self, x: Feature, residual: Feature) -> Feature:
        first = x.sources[0].tensor
        shape = output_shape(x.sources, self.filter.weight, self.geometry)
        if not _fits(residual, shape, autocast_dtype(first) or first.dtype):
            return Step.plus(self, x, residual)
        return self._run(x, residual.map)

    def beside(self, x: Feature, residual: Feature | None) -> Feature | None:
        weight = self.filter.weight
        if not self.geometry.is_depthwise(weight) or self.geometry.stride != (1, 1):
            return None
        (batch, channels, *size), dtype = x.map.shape, autocast_dtype(x.map) or x.map.dtype
        if dtype is not x.map.dtype or (
            residual and not _fits(residual, (batch, 2 * channels, *size), dtype)
        ):
            return None
        added = residual.map if residual else None

        def checked() -> Tensor:
            with rebuilding(x.map):
                return depthwise_bn_act(
                    x.map, weight, self.bias, self.norm, self.activation, added, keep_input=True
                )

        return x.with_map(
            self.repeats.run(x.sources, added, None, checked, beside=True)
            if self.repeats
            else checked()
        )

    def then(self, x: Feature, following: Step) -> Feature:
        weight = self.filter.weight
        gate = None if self.norm and self.norm.uses_batch_statistics else following.gate()
        if gate is None or gate.shape[1] != len(weight) or gate.device != weight.device:
            return following(self(x))
        return self._run(x, None, gate)

    def scaled(self, scale: Tensor) -> "ConvStep | None":
        if self.norm or self.activation != IDENTITY:
            return None
        weight, bias = self.filter.weight * scale[:, None, None, None], self.bias
        return ConvStep(Filter(weight), None if bias is None else bias * scale, self.geometry)

    def _run(self, x: Feature, residual: Tensor | None, gate: Tensor | None = None) -> Feature:
        sources = x.sources

        def checked() -> Tensor:
            with rebuilding(sources[-1].tensor):
                return convolve(
                    sources,
                    self.filter,
                    self.bias,
                    self.geometry,
                    self.norm,
                    self.activation,
                    residual,
                    gate,
                )

        return x.with_map(
            self.repeats.run(sources, residual, gate, checked) if self.repeats else checked()
        )

    def keep(self, live: bool = True) -> None:
        self.repeats = Repeats(
            self.filter, self.bias, self.geometry, self.norm, self.activation, live
        )

    def folded(self) -> "ConvStep":
        """With running statistics merged into the weight and the bias, in fp32 or better."""
        norm, weight = self.norm, self.filter.weight
        if norm is None or norm.uses_batch_statistics:
            return self
        scale, shift = affine(norm, torch.promote_types(weight.dtype, torch.float32))
        bias = shift if self.bias is None else shift + scale * self.bias
        return replace(
            self,
            filter=Filter(weight * scale[:, None, None, None]),
            bias=bias,
            norm=None,
            repeats=None,
        )

    def widened(self) -> "ConvStep":
        if self.filter.weight.element_size() >= 4:
            return self
        bias = None if self.bias is None else self.bias.float()
        return replace(self, filter=Filter(self.filter.weight.float()), bias=bias, repeats=None)

    def frozen(self, dtype: torch.dtype) -> "ConvStep":
        step = self.folded()
        bias = None if step.bias is None else step.bias.detach().to(dtype)
        filter_ = pack_filter(step.filter.weight.to(dtype), self.geometry.groups)
        if phases.applies(filter_.weight, self.geometry):
            stacked = phases.phase_weight(step.filter.weight).to(dtype)
            filter_ = filter_._replace(phases=pack_filter(stacked))
        step = replace(step, filter=filter_, bias=bias)
        step.keep(live=False)
        return step


def affine(norm: Norm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(scale, shift) of a norm with running statistics."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = (norm.running_var.to(dtype) + norm.eps).rsqrt()
    scale = scale if norm.weight is None else scale * norm.weight
    shift = -scale * norm.running_mean
    return scale, shift if norm.bias is None else shift + norm.bias


def _fits(residual: Feature, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether a sum needs neither broadcasting nor promotion."""
    return residual.is_map and residual.map.shape == shape and residual.map.dtype is dtype


def merge(branches: list[Step]) -> ConvStep | None:
    """One conv for a sum of centred convs and norms of the same input, as in RepConv."""
    convs = [step.folded() for step in branches if isinstance(step, ConvStep)]
    norms = [step for step in branches if isinstance(step, NormStep)]
    if not convs or len(convs) + len(norms) < len(branches):
        return None
    widest = max(convs, key=lambda step: step.filter.weight.numel())
    weight, geometry = torch.zeros_like(widest.filter.weight), widest.geometry
    out_channels, group_width = weight.shape[:2]
    if norms and group_width * geometry.groups != out_channels:
        return None
    for step in norms:
        # The identity is a 1×1 conv with a 1 at [o, o mod group width].
        eye = torch.eye(group_width).to(weight).repeat(geometry.groups, 1)[:, :, None, None]
        pointwise = Geometry(groups=geometry.groups)
        convs.append(ConvStep(Filter(eye), None, pointwise, step.norm, step.activation).folded())

    bias = weight.new_zeros(out_channels)
    for conv in convs:
        part = conv.filter.weight
        top, left = (
            wide - own for wide, own in zip(geometry.padding, conv.geometry.padding, strict=True)
        )
        shape = (*part.shape[:2], part.shape[2] + 2 * top, part.shape[3] + 2 * left)
        aligned = conv.geometry._replace(padding=geometry.padding) == geometry._replace(
            dilation=(1, 1)
        )
        linear = conv.norm is None and conv.activation == IDENTITY
        if not (linear and aligned and min(top, left) >= 0 and shape == weight.shape):
            return None
        weight[:, :, top : top + part.shape[2], left : left + part.shape[3]] += part
        bias += 0 if conv.bias is None else conv.bias
    return ConvStep(Filter(weight), bias, geometry)
