"""The kernels are fp32 GEMMs, so bf16 maps are widened first."""

import torch
from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.maps import cast, new_map
from agrikern.runtime.native import new_floats, view, whole

MAX_SIDE = 2048  # each worker holds three side × side matrices


def refusal(x: Tensor, depth: int) -> str | None:
    return f"a side of over {MAX_SIDE} pixels" if max(x.shape[2:]) > MAX_SIDE else None


def _widened(*maps: Tensor | None) -> list[Tensor | None]:
    return [
        x if x is None or x.dtype is torch.float32 else new_map(new_floats(0), x.shape).copy_(x)
        for x in maps
    ]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gamma: Tensor | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result and, if `keep`, the fp32 attended values before γ, and each softmax's state."""
    softmaxes, scale = new_floats(len(v), *v.shape[2:], 2), native.floats(gamma)
    *qkv, residual = _widened(q, k, v, residual)
    out = new_map(softmaxes, v.shape)
    attended = new_map(out) if keep else out
    inputs = tuple(map(view, qkv)), whole(scale), view(residual)
    native.call("criss_cross_forward", *inputs, view(attended), whole(softmaxes), view(out))
    return cast(out, dtype), attended, softmaxes


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gamma: Tensor | None,
    attended: Tensor,
    softmaxes: Tensor,
    *grads: Tensor,
) -> Tensor:
    """Fills the gradients of q, k and v, and returns Σ grad · attended of each pixel."""
    deltas, scale, (upstream, *qkv) = (
        new_floats(*softmaxes.shape[:3]),
        native.floats(gamma),
        _widened(grad, q, k, v),
    )
    inputs = view(upstream), tuple(map(view, qkv)), whole(scale), view(attended), whole(softmaxes)
    native.call("criss_cross_backward", *inputs, whole(deltas), tuple(map(view, grads)))
    return deltas
