"""BiFPN's fusion: normalising, upsampling, the sum and the activation in one pass."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops.activation import Activation
from agrikern.ops.bifpn import reference
from agrikern.ops.bifpn.reference import NORMALIZATIONS
from agrikern.ops.conv.arguments import Source, as_sources
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import channels_last, in_layout
from agrikern.runtime.backend import needs_graph, needs_reference
from agrikern.runtime.maps import (
    check_map,
    check_tensor,
    companion_dtypes,
    is_channels_last,
    new_map,
)

OP = Op("bifpn")
MAX_SOURCES = 8


class Weighting(NamedTuple):
    normalization: str
    eps: float
    activation: Activation

    @property
    def codes(self) -> tuple[int, float, int, float]:
        kind, activation = NORMALIZATIONS.index(self.normalization), self.activation
        return kind, float(self.eps), activation.code, float(activation.slope)


def weighted_sum(
    maps: Sequence[Tensor | Source],
    weights: Tensor,
    normalization: str = "relu",
    eps: float = 1e-4,
    activation: Activation | str | None = None,
) -> Tensor:
    """activation(Σ ŵᵢ · mapsᵢ). A `Source` may be upsampled on the way in.

    ŵ is w / (Σw + eps) for "linear", the same of ReLU(w) for "relu", w / (ΣSiLU(w) + eps) for
    "silu", softmax(w) for "softmax", and w itself for "none".
    """
    sources, weighting = (
        as_sources("maps", maps),
        Weighting(normalization, eps, Activation.of(activation)),
    )
    reference.check_normalization(normalization)
    tensors, upsampled, scales = zip(*sources, strict=True)
    if any(scale is not None for scale in scales):
        raise ValueError("maps must have no scale of their own: `weights` scales them")
    if needs_reference(*tensors, weights):
        return reference.weighted_sum(sources, weights, *weighting)
    _check(sources, weights)
    kernels = OP.kernels(
        tensors[0], unless=f"over {MAX_SOURCES} maps" if len(sources) > MAX_SOURCES else None
    )
    if kernels is None:
        return reference.weighted_sum(sources, weights, *weighting)

    # Without upsampling the op is pointwise, so NCHW memory can be read as channels-last.
    planar = not any(upsampled) and all(x.is_contiguous() for x in tensors)
    batch, channels, height, width = tensors[0].shape
    inputs = [
        x.view(batch, height, width, channels).permute(0, 3, 1, 2) if planar else channels_last(x)
        for x in tensors
    ]
    if needs_graph(weights, *inputs):
        y = _WeightedSum.apply(kernels, weighting, upsampled, weights, *inputs)
    else:
        y = _forward(kernels, list(map(Source, inputs, upsampled)), weights, weighting)
    if planar:
        return y.permute(0, 2, 3, 1).view(y.shape)
    return in_layout(y, is_channels_last(tensors[0]))


def _check(sources: Sequence[Source], weights: Tensor) -> None:
    first = sources[0].tensor
    for i, source in enumerate(sources):
        check_map(f"maps[{i}]", source.tensor)
        shape = (*first.shape[:2], *source.stored_size(sources[0].size))
        check_tensor(f"maps[{i}]", source.tensor, shape, first.device, (first.dtype,))
    check_tensor("weights", weights, (len(sources),), first.device, companion_dtypes(first.dtype))


def _forward(
    kernels: ModuleType, sources: list[Source], weights: Tensor, weighting: Weighting
) -> Tensor:
    out = new_map(sources[0].tensor, (*sources[0].tensor.shape[:2], *sources[0].size))
    kernels.forward(sources, weights, weighting.codes, out)
    return out


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: ModuleType,
        weighting: Weighting,
        upsampled: tuple[bool, ...],
        weights: Tensor,
        *maps: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(weights, *maps)
        ctx.kernels, ctx.weighting, ctx.upsampled = kernels, weighting, upsampled
        return _forward(kernels, list(map(Source, maps, upsampled)), weights, weighting)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weights, *maps), weighting = ctx.saved_tensors, ctx.weighting
        sources, grads = list(map(Source, maps, ctx.upsampled)), list(map(new_map, maps))
        dots = ctx.kernels.backward(channels_last(grad), sources, weights, weighting.codes, grads)
        with torch.enable_grad():  # a handful of numbers
            raw = weights.detach().float().requires_grad_()
            (grad_weights,) = torch.autograd.grad(
                reference.normalize(raw, *weighting[:2]), raw, dots
            )
        return None, None, None, grad_weights, *grads
