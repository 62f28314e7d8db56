"""BiFPN's fusion: normalising, upsampling, the sum and the activation in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.autograd import first_order
from agrikern.ops.bifpn import reference
from agrikern.ops.conv.arguments import Source, as_sources
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import as_read, channels_last, nchw_fallback_reason
from agrikern.ops.library import compilable
from agrikern.ops.norm_act.bound import as_planned
from agrikern.ops.operation import Operation, Run, converting
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import (
    MapSpec,
    check_map,
    check_tensor,
    companion_dtypes,
    is_channels_last,
)

OP = Op("bifpn")
MAX_SOURCES = 8


class Weighting(NamedTuple):
    normalization: str
    eps: float
    activation: Activation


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
    sources = as_sources("maps", maps)
    reference.check_normalization(normalization)
    if any(source.scale is not None for source in sources):
        raise ValueError("maps must have no scale of their own: `weights` scales them")
    return WeightedSum(
        sources, weights, Weighting(normalization, eps, Activation.of(activation))
    ).run()


@compilable
@dataclass
class WeightedSum(Operation):
    name = OP.name

    sources: Sequence[Source]
    weights: Tensor
    weighting: Weighting

    def operands(self) -> tuple[Any, ...]:
        return self.weights, *[source.tensor for source in self.sources]

    def reference(self, weights: Tensor, *maps: Tensor) -> Tensor:
        sources = [Source(x, source.upsample) for x, source in zip(maps, self.sources, strict=True)]
        return reference.weighted_sum(sources, weights, *self.weighting)

    def check(self) -> None:
        _check(self.sources, self.weights)

    def plan(self) -> Run | None:
        maps, upsampled, _ = zip(*self.sources, strict=True)
        unless = f"over {MAX_SOURCES} maps" if len(maps) > MAX_SOURCES else None
        kernels = OP.kernels(maps[0], unless=unless)
        if kernels is None:
            return None
        batch, channels = maps[0].shape[:2]
        height, width = self.sources[0].size
        shape = batch, channels, height, width
        specs, converters = zip(*(as_read(x, x.dtype) for x in maps), strict=True)
        sources = list(zip(specs, upsampled, strict=True))
        bound = kernels.BoundSum(sources, specs[0].dense(shape), self.weighting)
        run = partial(direct_apply(_WeightedSum), bound, specs)
        if any(upsampled) or not all(map(nchw_fallback_reason, maps)):
            return converting(run, [None, *converters])

        # Without upsampling the op is pointwise, so NCHW memory can be read as channels-last.
        def on_planes(weights: Tensor, *planar: Tensor) -> Tensor:
            views = [x.view(batch, height, width, channels).permute(0, 3, 1, 2) for x in planar]
            return run(weights, *views).permute(0, 2, 3, 1).view(shape)

        return on_planes

    def keeps_channels_last(self) -> bool:
        return is_channels_last(self.sources[0].tensor)


def _check(sources: Sequence[Source], weights: Tensor) -> None:
    first = sources[0].tensor
    for i, source in enumerate(sources):
        check_map(f"maps[{i}]", source.tensor)
        shape = (*first.shape[:2], *source.stored_size(sources[0].size))
        check_tensor(f"maps[{i}]", source.tensor, shape, first.device, (first.dtype,))
    check_tensor("weights", weights, (len(sources),), first.device, companion_dtypes(first.dtype))


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, bound: Any, specs: Sequence[MapSpec], weights: Tensor, *maps: Tensor
    ) -> Tensor:
        ctx.save_for_backward(weights, *maps)
        ctx.bound = bound
        ctx.specs = specs
        return bound.forward(maps, weights)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, *kept = saved
        maps = list(map(as_planned, kept, ctx.specs))
        return None, None, *ctx.bound.backward(channels_last(grad), maps, weights)
