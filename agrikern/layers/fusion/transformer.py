"""The steps of blocks in a transformer's form: a norm, a mixer and a layer scale, as a residual."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.layers.fusion.conv_step import ConvStep
from agrikern.layers.fusion.flow import Feature, Named, Step, snapshot
from agrikern.layers.fusion.leaves import chain
from agrikern.layers.fusion.wiring import Sum
from agrikern.ops import Activation, gated_depthwise
from agrikern.ops.layout import channels_last
from agrikern.runtime.backend import autocast_dtype, without_autocast
from agrikern.runtime.maps import widened


@dataclass(slots=True)
class LayerNorm(Step):
    """Over the channels of each pixel or, with `whole_image`, over all of each image.

    PyTorch's own kernels do either in one pass over a channels-last map.
    """

    weight: Tensor
    bias: Tensor
    eps: float
    whole_image: bool = False

    def __call__(self, x: Feature) -> Feature:
        options = self.weight, self.bias, self.eps
        if self.whole_image:
            return x.with_map(channels_last(F.group_norm(x.map, 1, *options)))
        pixels = x.map.permute(0, 2, 3, 1)
        if autocast_dtype(pixels):
            pixels = widened(pixels)
        return x.with_map(F.layer_norm(pixels, pixels.shape[3:], *options).permute(0, 3, 1, 2))

    def frozen(self, dtype: torch.dtype) -> Step:
        return replace(self, weight=snapshot(self.weight, dtype), bias=snapshot(self.bias, dtype))


@dataclass(slots=True)
class LayerScale(Step):
    """γ ⊙ step(x). γ starts near 1e-6, so in half precision it stays out of the step's weights."""

    step: Step
    gamma: Tensor

    def _folded(self, dtype: torch.dtype) -> Step | None:
        return self.step.scaled(self.gamma) if dtype.itemsize >= 4 else None

    def __call__(self, x: Feature) -> Feature:
        return x.with_map(self.step(x).map * self.gamma[:, None, None])

    def plus(self, x: Feature, residual: Feature) -> Feature:
        if folded := self._folded(autocast_dtype(self.gamma) or self.gamma.dtype):
            return folded.plus(x, residual)
        return x.with_map(torch.addcmul(residual.map, self.step(x).map, self.gamma[:, None, None]))

    def parts(self) -> Sequence[Step]:
        return (self.step,)

    def frozen(self, dtype: torch.dtype) -> Step:
        if folded := self._folded(dtype):
            return folded.frozen(dtype)
        return LayerScale(self.step.frozen(dtype), snapshot(self.gamma, dtype))


def scaled_residual(step: Step, gamma: Tensor | None) -> Step:
    return Sum([chain(), step if gamma is None else LayerScale(step, gamma)])


def mlp(norm: LayerNorm, first: Any, second: Any, gamma: Tensor | None) -> Step:
    """x + γ ⊙ second(GELU(first(norm x))), for two Linears or 1×1 convs."""
    widen = ConvStep.pointwise(first).finished_by(None, Activation("gelu"))
    return scaled_residual(chain(norm, widen, ConvStep.pointwise(second)), gamma)


@dataclass(slots=True)
class GatedConv(Step):
    """gnconv. Each order's product is the epilogue of its share of the depthwise conv."""

    proj_in: ConvStep
    weight: Tensor  # of the depthwise conv, scaled
    bias: Tensor
    links: Sequence[ConvStep]  # the 1×1 conv after each product; the last is `proj_out`
    kind = "gnconv"

    @classmethod
    def of(cls, proj_in: Any, depthwise: Any, links: Sequence[Any], scale: float) -> "GatedConv":
        weight, bias = (t if scale == 1 else t * scale for t in (depthwise.weight, depthwise.bias))
        return cls(
            ConvStep.pointwise(proj_in), weight, bias, [ConvStep.pointwise(link) for link in links]
        )

    def __call__(self, x: Feature) -> Feature:
        return self._run(x, None)

    def plus(self, x: Feature, residual: Feature) -> Feature:
        return self._run(x, residual)

    def _run(self, x: Feature, residual: Feature | None) -> Feature:
        projected = self.proj_in(x)
        if projected.map.dtype is not torch.float16:
            return self._gates(projected, residual)
        # A product of five factors can pass 65,504 where the result does not.
        wide = GatedConv(
            self.proj_in,
            self.weight.float(),
            self.bias.float(),
            [link.widened() for link in self.links],
        )
        with without_autocast(projected.map):
            y = wide._gates(x.with_map(projected.map.float()), None).map.half()
        return x.with_map(y if residual is None else residual.map + y)

    def _gates(self, x: Feature, residual: Feature | None) -> Feature:
        widths = [link.filter.weight.shape[1] for link in self.links]
        gate, *maps = x.map.split([widths[0], *widths], 1)
        orders = zip(
            maps, self.weight.split(widths), self.bias.split(widths), self.links, strict=True
        )
        for source, weight, bias, link in orders:
            x = x.with_map(gated_depthwise(source, weight, bias, gate))
            x = link.plus(x, residual) if residual and link is self.links[-1] else link(x)
            gate = x.map
        return x

    def scaled(self, scale: Tensor) -> Step | None:
        last = self.links[-1].scaled(scale)
        return last and replace(self, links=[*self.links[:-1], last])

    def frozen(self, dtype: torch.dtype) -> Step:
        inner = torch.float32 if dtype is torch.float16 else dtype
        tensors = snapshot(self.weight, inner), snapshot(self.bias, inner)
        return GatedConv(
            self.proj_in.frozen(dtype), *tensors, [link.frozen(inner) for link in self.links]
        )


def hor_block(
    norms: Sequence[Any], mixer: Step, linears: Sequence[Any], gammas: Sequence[Tensor | None]
) -> Step:
    first, second = (LayerNorm(norm.weight, norm.bias, norm.eps) for norm in norms)
    halves = (
        scaled_residual(chain(first, mixer), gammas[0]),
        mlp(second, linears[0], linears[1], gammas[1]),
    )
    return Named(chain(*halves), "horblock")
