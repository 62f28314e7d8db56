from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.bifpn import Weighting
from agrikern.ops.bifpn.reference import NORMALIZATIONS, normalize
from agrikern.runtime import native
from agrikern.runtime.maps import MapSpec, new_map
from agrikern.runtime.native import dense_floats, view


class BoundSum:
    def __init__(
        self, sources: Sequence[tuple[MapSpec, bool]], out: MapSpec, weighting: Weighting
    ) -> None:
        """A source is a map, and whether it is upsampled."""
        normalization, eps, activation = weighting
        kind = NORMALIZATIONS.index(normalization)
        self._weighting = weighting
        self._codes = kind, float(eps), activation.code, float(activation.slope)
        self._upsampled = [upsample for _, upsample in sources]
        self._new_out = out.allocator()

    def _views(self, maps: Sequence[Tensor]) -> list[Any]:
        return [(view(x, x.dtype), up) for x, up in zip(maps, self._upsampled, strict=True)]

    def forward(self, maps: Sequence[Tensor], weights: Tensor) -> Tensor:
        out = self._new_out()
        raw = native.floats(weights)
        fields = dense_floats(raw), *self._codes
        native.call("weighted_sum_forward", self._views(maps), fields, view(out, out.dtype))
        return out

    def backward(self, grad: Tensor, maps: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
        """The gradients of the weights and of the maps."""
        raw = native.floats(weights)
        grads = list(map(new_map, maps))
        dots = native.new_floats(len(maps))  # the gradient of the normalised weights
        dtype = grads[0].dtype
        inputs = view(grad, dtype), self._views(maps), (dense_floats(raw), *self._codes)
        native.call(
            "weighted_sum_backward", *inputs, [view(g, dtype) for g in grads], dense_floats(dots)
        )
        with torch.enable_grad():  # a handful of numbers
            leaf = weights.detach().float().requires_grad_()
            shares = normalize(leaf, self._weighting.normalization, self._weighting.eps)
            return [*torch.autograd.grad(shares, leaf, dots), *grads]
