"""softmax(scale · q kᵀ) v, keeping no matrix of weights: in our CPU kernel or PyTorch's SDPA."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.autograd import Gradients, first_order, only_needed
from agrikern.runtime import native
from agrikern.runtime.backend import autocast_dtype, needs_graph
from agrikern.runtime.internals import direct_apply


def dot_product_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Of [B, heads, tokens, features]. The features of v may differ in number."""
    if _has_kernel(q, k, v) and scale > 0:
        attend = direct_apply(_Attention) if needs_graph(q, k, v) else _forward
        return attend(_adjoining(q), k, v, scale).transpose(1, 2)
    # SDPA's fused kernels want one number of features, whose values adjoin.
    depth = max(q.shape[3], v.shape[3])
    padded = (x if x.shape[3] == depth else F.pad(x, (0, depth - x.shape[3])) for x in (q, k, v))
    query, key, value = map(_adjoining, padded)
    return F.scaled_dot_product_attention(query, key, value, scale=scale)[..., : v.shape[3]]


def _has_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """The kernels are fp32. Shapes that do not match are PyTorch's to refuse."""
    return (
        all(native.serves(x) and x.dtype is torch.float32 for x in (q, k, v))
        and autocast_dtype(q) is None
        and q.shape[:2] == k.shape[:2]
        and q.shape[3] == k.shape[3]
        and k.shape[:3] == v.shape[:3]
    )


def _new_like(x: Tensor, features: int, parts: int = 1) -> Tensor:
    """[parts · B, tokens, heads, features], whose heads join into channels without a copy."""
    batch, heads, tokens, _ = x.shape
    return x.new_empty((parts * batch, tokens, heads, features))


def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    out = _new_like(q, features=v.shape[3])
    native.call("attention_forward", *map(_heads, (q, k, v)), scale, _heads(out.transpose(1, 2)))
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.scale = scale
        return _forward(q, k, v, scale)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> Gradients:
        q, k, v = saved
        batch, heads, tokens, _ = q.shape
        # A task is one head, or some of its queries where there are more threads than heads.
        parts = min(-(-torch.get_num_threads() // (batch * heads)), tokens)
        inputs = _adjoining(grad.transpose(1, 2)), _adjoining(q), k, v
        grad_q = _new_like(q, q.shape[3]).transpose(1, 2)
        sums = [_new_like(x, x.shape[3], parts).transpose(1, 2) for x in (k, v)]
        outputs = map(_heads, (grad_q, *sums))
        native.call("attention_backward", *map(_heads, inputs), ctx.scale, *outputs)
        if parts > 1:
            sums = [x.unflatten(0, (parts, batch)).sum(0) for x in sums]
        return only_needed(ctx, (grad_q, *sums))


def _adjoining(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _heads(x: Tensor) -> tuple[int, ...]:
    """The Heads of kernels.h."""
    return (native.address(x), *x.shape, *x.stride())
