"""softmax(scale · q kᵀ) v becomes fused attention, which stores no matrix of weights."""

from typing import Any

from torch import Tensor

from agrikern.ops.dot_product import dot_product_attention
from agrikern.program.ir import Node, Segment
from agrikern.program.traced import Traced

PRODUCTS = ("matmul", "bmm")


def attend(
    q: Tensor, k_t: Tensor, v: Tensor, scale: float, is_transposed: bool, transposes_q: bool
) -> Tensor:
    """With `is_transposed`, v and the result have their features before their tokens."""
    q = q.mT if transposes_q else q
    is_usual = (
        q.ndim in (3, 4)
        and q.shape[:-2] == k_t.shape[:-2] == v.shape[:-2]
        and q.dtype is k_t.dtype is v.dtype
    )
    if not is_usual:
        weights = (q * scale @ k_t).softmax(-1)
        return v @ weights.mT if is_transposed else weights @ v
    v = v.mT if is_transposed else v
    query, key, value = (x if x.ndim == 4 else x[:, None] for x in (q, k_t.mT, v))
    out = dot_product_attention(query, key, value, scale)
    out = out if q.ndim == 4 else out[:, 0]
    return out.mT if is_transposed else out


def fuse_attention(segment: Segment) -> Segment:
    """The nodes that this leaves unread are removed by a later pass."""
    producers = segment.producers()
    readers = segment.readers()

    def arguments(value: Any, *names: str) -> tuple[Any, ...]:
        """Of the call that gives a value which is read once, if it has one of these names."""
        node = producers.get(value)
        op = node.op if node and len(readers[value]) == 1 else None
        if not isinstance(op, Traced) or op.template.name not in names:
            return ()
        args, kwargs = op.call
        return (
            *args,
            *(x for name, x in kwargs.items() if name != "_stacklevel" and x is not None),
        )

    def unscaled(value: Any) -> tuple[Any, float]:
        """What a constant multiplies to give the value, and that constant."""
        match arguments(value, "mul"), arguments(value, "div", "truediv"):
            case ((x, float(factor) | int(factor)), _) | ((float(factor) | int(factor), x), _):
                return x, float(factor)
            case _, (x, float(divisor) | int(divisor)) if divisor:
                return x, 1 / divisor
        return value, 1.0

    def untransposed(value: Any) -> tuple[Any, bool]:
        x, *dimensions = arguments(value, "transpose") or (None,)
        return (x, True) if dimensions in ([-2, -1], [-1, -2]) else (value, False)

    def fused(weights: Any, v: Any, is_transposed: bool) -> Traced | None:
        scores, *options = arguments(weights, "softmax") or (None,)
        if options != [-1]:
            return None
        product, scale = unscaled(scores)
        factors = arguments(product, *PRODUCTS)
        if len(factors) != 2:
            return None
        scaled_q, transposes_q = untransposed(factors[0])
        q, q_scale = unscaled(scaled_q)
        if not scale * q_scale > 0:
            return None
        return Traced.of(attend, q, factors[1], v, scale * q_scale, is_transposed, transposes_q)

    nodes = []
    for node in segment.nodes:
        op = node.op
        if type(op) is Traced and op.template.name in PRODUCTS and len(op.call[0]) == 2:
            left, right = op.call[0]
            weights, is_transposed = untransposed(right)
            op = fused(left, right, False) or (is_transposed and fused(weights, left, True)) or op
        nodes.append(Node(op, node.outputs, node.block))
    return segment.with_nodes(nodes)
