"""The steps of EVC's two branches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agrikern.layers.fusion.conv_step import NormStep
from agrikern.layers.fusion.flow import Feature, Named, Step, snapshot
from agrikern.layers.fusion.leaves import chain
from agrikern.layers.fusion.transformer import LayerNorm, mlp, scaled_residual
from agrikern.layers.fusion.wiring import Sum
from agrikern.ops import Activation, soft_encoding

Unit = Sequence[Any]  # a conv, and its norm or None
RELU, SILU = NormStep(None, Activation("relu")), NormStep(None, Activation("silu"))


@dataclass(slots=True)
class Encode(Step):
    codewords: Tensor
    scale: Tensor
    kind = "encoding"

    def __call__(self, x: Feature) -> Feature:
        return x.with_value(soft_encoding(x.map, self.codewords, self.scale))

    def frozen(self, dtype: torch.dtype) -> Step:
        return Encode(snapshot(self.codewords, dtype), snapshot(self.scale, dtype))


@dataclass(slots=True)
class CenterGate(Step):
    """ReLU(u + u ⊙ gate), which is u ⊙ (1 + gate) since u comes from a ReLU."""

    encode: Step
    norm: nn.Module  # over the codewords
    linear: nn.Module
    kind = "visual_center"

    def __call__(self, x: Feature) -> Feature:
        gate = self.linear(F.relu(self.norm(self.encode(x).plain())).mean(1)).sigmoid()
        return x.with_map(x.map * (1 + gate)[:, :, None, None])

    def frozen(self, dtype: torch.dtype) -> Step:
        return replace(self, encode=self.encode.frozen(dtype))


def visual_center(
    units: Sequence[Unit], encode: Encode, norm: nn.Module, linear: nn.Module
) -> Step:
    """`units` are the bottleneck's three, its shortcut's, and the encoding's projection."""
    narrow, middle, widen, shortcut, projection = units
    bottleneck = Sum([chain(*shortcut), chain(*narrow, RELU, *middle, RELU, *widen)])
    gate = CenterGate(chain(*projection, RELU, encode), norm, linear)
    return Named(chain(bottleneck, RELU, gate), gate.kind)


def light_mlp(norms: Sequence[Any], units: Sequence[Unit], gammas: Sequence[Tensor | None]) -> Step:
    """`units` are the depthwise 1×1 conv, the pointwise one, and the MLP's two."""
    (depthwise, after), pointwise, (first, _), (second, _) = units
    # The depthwise conv is one factor per channel, which the norm before it takes.
    factor = depthwise.weight.flatten()
    bias = norms[0].bias * factor
    bias = bias if depthwise.bias is None else bias + depthwise.bias
    mixer = chain(
        LayerNorm(norms[0].weight * factor, bias, norms[0].eps, True), after, SILU, *pointwise, SILU
    )
    norm = LayerNorm(norms[1].weight, norms[1].bias, norms[1].eps, True)
    return Named(
        chain(scaled_residual(mixer, gammas[0]), mlp(norm, first, second, gammas[1])), "light_mlp"
    )
