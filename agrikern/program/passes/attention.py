"""softmax(scale · q kᵀ) v becomes fused attention, which stores no matrix of weights."""

from typing import Any

from torch import Tensor

from agrikern.ops.dot_product import dot_product_attention
from agrikern.program.ir import Node, Segment
from agrikern.program.traced import Traced

PRODUCTS = ("matmul", "bmm")


def attend(q: Tensor, k_t: Tensor, v: Tensor, scale: float, is_transposed: bool) -> Tensor:
    """With `is_transposed`, v and the result have their features before their tokens."""
    is_usual = (
        q.ndim in (3, 4)
        and q.shape[:-2] == k_t.shape[:-2] == v.shape[:-2]
        and q.dtype is k_t.dtype is v.dtype
    )
    if not is_usual:
        weights = (q @ k_t * scale).softmax(-1)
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

    def fused(weights: Any, v: Any, is_transposed: bool) -> Traced | None:
        scores, *options = arguments(weights, "softmax") or (None,)
        if options != [-1]:
            return None
        scale = 1.0
        match arguments(scores, "mul"), arguments(scores, "div", "truediv"):
            case ((product, float(factor) | int(factor)), _) | (
                (float(factor) | int(factor), product),
                _,
            ):
                scores = product
                scale = float(factor)
            case _, (product, float(divisor) | int(divisor)) if divisor:
                scores = product
                scale = 1 / divisor
        factors = arguments(scores, *PRODUCTS)
        if len(factors) != 2 or not scale > 0:
            return None
        return Traced.of(attend, *factors, v, scale, is_transposed)

    nodes = []
    for node in segment.nodes:
        op = node.op
        if type(op) is Traced and op.template.name in PRODUCTS and len(op.call[0]) == 2:
            left, right = op.call[0]
            weights, *dimensions = arguments(right, "transpose") or (None,)
            is_transposed = dimensions in ([-2, -1], [-1, -2])
            op = fused(left, right, False) or (is_transposed and fused(weights, left, True)) or op
        nodes.append(Node(op, node.outputs, node.block))
    return segment.with_nodes(nodes)
