"""Sizes, and tensors made from sizes alone, are computed once for each plan.

So a grid that a forward builds on the host and copies to the GPU does not prevent a replay.
"""

from dataclasses import replace

from agrikern.program.ir import Segment, Value
from agrikern.program.traced import Query, Traced


def mark_static(segment: Segment) -> Segment:
    """Not a tensor that leaves the segment, since other code may change it."""
    static: set[Value] = set()
    nodes = []
    for node in segment.nodes:
        is_private = segment.outputs.isdisjoint(node.outputs)
        follows = isinstance(node.op, Traced) and is_private and static.issuperset(node.inputs)
        if follows or isinstance(node.op, Query):
            static.update(node.outputs)
            node = replace(node, op=replace(node.op, is_static=True))
        nodes.append(node)
    return segment.with_nodes(nodes)
