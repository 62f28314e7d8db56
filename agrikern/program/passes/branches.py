"""For `freeze`: running statistics and RepConv's branches go into a conv's constant weights."""

from dataclasses import replace
from typing import Any

from agrikern.ops.activation import IDENTITY
from agrikern.ops.conv import Conv
from agrikern.ops.conv.arguments import Filter, Source
from agrikern.ops.norm_act import NormAct
from agrikern.program.folding import LinearConv, fold_norm, identity_like, merge_branches
from agrikern.program.ir import Node, Segment, Value
from agrikern.program.nodes import Add


def _weights(conv: Conv) -> LinearConv:
    return LinearConv(conv.filter.weight, conv.bias, conv.geometry)


def _with_weights(conv: Conv, weights: LinearConv) -> Conv:
    return replace(
        conv, filter=Filter(weights.weight), bias=weights.bias, geometry=weights.geometry, norm=None
    )


def _has_running_norm(op: Any) -> bool:
    return op.norm is not None and not op.norm.uses_batch_statistics


def _merged(first: Any, second: Any) -> Conv | None:
    """One conv for the sum of a conv and of another conv or a norm of the same input."""
    conv, other = (first, second) if isinstance(first, Conv) else (second, first)
    if not (isinstance(conv, Conv) and isinstance(other, Conv | NormAct)):
        return None
    if conv.norm or conv.activation != IDENTITY or other.activation != IDENTITY:
        return None
    branch = None
    if isinstance(other, Conv):
        branch = _weights(other) if other.sources == conv.sources and not other.norm else None
    elif conv.sources == [Source(other.x)] and _has_running_norm(other):
        identity = identity_like(_weights(conv))
        branch = identity and fold_norm(identity, other.norm)
    merged = branch and merge_branches([_weights(conv), branch])
    return _with_weights(conv, merged) if merged else None


def fold_norms_and_branches(segment: Segment) -> Segment:
    readers = segment.readers()
    nodes: dict[Value, Node] = {}
    for node in segment.nodes:
        op = node.op
        if isinstance(op, Conv) and _has_running_norm(op):
            op = _with_weights(op, fold_norm(_weights(op), op.norm))
        elif (
            isinstance(op, Add)
            and all(x in nodes and len(readers[x]) == 1 for x in node.inputs)
            and (merged := _merged(nodes[op.first].op, nodes[op.second].op))
        ):
            del nodes[op.first], nodes[op.second]
            op = merged
        nodes[node.output] = replace(node, op=op)
    return segment.with_nodes(list(nodes.values()))
