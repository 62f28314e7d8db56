"""Removes the nodes whose results nothing reads."""

from agrikern.program.ir import Segment
from agrikern.program.traced import Check, Traced


def remove_unread(segment: Segment, is_frozen: bool) -> Segment:
    """Unless the model is frozen, only traced functions go: other nodes may track statistics."""
    read = set(segment.outputs)
    nodes = []
    for node in reversed(segment.nodes):
        may_go = (is_frozen or isinstance(node.op, Traced)) and not isinstance(node.op, Check)
        if not may_go or not read.isdisjoint(node.outputs):
            nodes.append(node)
            read.update(node.inputs)
    return segment.with_nodes(nodes[::-1])
