"""softmax(scale · q kᵀ) v, keeping no matrix of weights: in our CPU kernel or PyTorch's SDPA."""

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.backend import autocast_dtype, needs_graph


def dot_product_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Of [B, heads, tokens, features]. The features of v may differ in number."""
    if _has_kernel(q, k, v) and scale > 0:
        batch, heads, tokens, _ = q.shape
        q = _adjoining(q)
        out = q.new_empty((batch, tokens, heads, v.shape[3])).transpose(1, 2)
        native.call("attention_forward", _heads(q), _heads(k), _heads(v), scale, _heads(out))
        return out
    # SDPA's fused kernels want one number of features, whose values adjoin.
    depth = max(q.shape[3], v.shape[3])
    padded = (x if x.shape[3] == depth else F.pad(x, (0, depth - x.shape[3])) for x in (q, k, v))
    query, key, value = map(_adjoining, padded)
    return F.scaled_dot_product_attention(query, key, value, scale=scale)[..., : v.shape[3]]


def _has_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """The kernel is fp32, and has no backward. Shapes that do not match are PyTorch's to refuse."""
    return (
        all(native.serves(x) and x.dtype is torch.float32 for x in (q, k, v))
        and not needs_graph(q, k, v)
        and autocast_dtype(q) is None
        and q.shape[:2] == k.shape[:2]
        and q.shape[3] == k.shape[3]
        and k.shape[:3] == v.shape[:3]
    )


def _adjoining(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _heads(x: Tensor) -> tuple[int, ...]:
    """The Heads of kernels.h."""
    return (native.address(x), *x.shape, *x.stride())
