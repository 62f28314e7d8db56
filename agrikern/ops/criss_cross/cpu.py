"""The kernels are fp32 GEMMs, so bf16 maps are widened first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agrikern.ops.criss_cross.reference import split
from agrikern.runtime import native
from agrikern.runtime.maps import MapSpec, cast, new_map
from agrikern.runtime.native import dense_floats, new_floats, view

MAX_SIDE = 2048  # each worker holds three side × side matrices


def refusal(x: Tensor, depth: int = 0) -> str | None:
    return f"a side of over {MAX_SIDE} pixels" if max(x.shape[2:], default=0) > MAX_SIDE else None


def _widened(*maps: Tensor | None) -> list[Tensor | None]:
    return [
        x if x is None or x.dtype is torch.float32 else new_map(new_floats(0), x.shape).copy_(x)
        for x in maps
    ]


class BoundCrissCross:
    def __init__(
        self,
        maps: Sequence[MapSpec],
        depth: int,
        residual: MapSpec | None,
        out: MapSpec,
        keep: bool,
    ) -> None:
        """`keep` is for a backward pass."""
        self._depth = depth
        self._dtype = out.dtype
        self._keep = keep

    def forward(
        self, maps: Sequence[Tensor], gamma: Tensor | None, residual: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The result and, if kept, the fp32 attended values before γ, and each softmax's state."""
        q, k, v = split(maps, self._depth)
        softmaxes = new_floats(len(v), *v.shape[2:], 2)
        scale = native.floats(gamma)
        *qkv, residual = _widened(q, k, v, residual)
        out = new_map(softmaxes, v.shape)
        attended = new_map(out) if self._keep else out
        inputs = tuple(map(view, qkv)), dense_floats(scale), view(residual)
        native.call(
            "criss_cross_forward", *inputs, view(attended), dense_floats(softmaxes), view(out)
        )
        return cast(out, self._dtype), attended, softmaxes

    def backward(
        self,
        grad: Tensor,
        maps: Sequence[Tensor],
        gamma: Tensor | None,
        attended: Tensor,
        softmaxes: Tensor,
    ) -> tuple[Tensor | None, Tensor, list[Tensor]]:
        """The gradients of γ, of a residual in the maps' dtype, and of the maps."""
        # Each gets a sum from its row and one from its column, so they meet in fp32.
        grads = [new_map(attended, x.shape) for x in maps]
        deltas = new_floats(*softmaxes.shape[:3])  # Σ grad · attended of each pixel
        scale = native.floats(gamma)
        upstream, *qkv = _widened(grad, *split(maps, self._depth))
        inputs = view(upstream), tuple(map(view, qkv)), dense_floats(scale), view(attended)
        outputs = dense_floats(deltas), tuple(map(view, split(grads, self._depth)))
        native.call("criss_cross_backward", *inputs, dense_floats(softmaxes), *outputs)
        return None if gamma is None else deltas.sum().view(gamma.shape), grad, grads
