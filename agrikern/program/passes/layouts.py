"""Maps stay channels-last between nodes, and other code sees them as the plain model holds them."""

from typing import Any

from agrikern.program.ir import Node, Segment, Value, substitute
from agrikern.program.nodes import ToChannelsLast, ToContiguous, is_fused


def convert_layouts(segment: Segment, exposed: set[Value], channels_last: bool) -> Segment:
    """`exposed` are the values that other code gives or gets.

    Every reader of such a value reads the very tensor that the other code sees, so that its
    gradient is whole.
    """
    readers = segment.readers()
    converted: dict[Value, Any] = {}
    nodes = []
    for node in segment.nodes:
        for x in node.inputs:
            # A kernel converts its own input, which is enough where it is the only reader.
            is_shared = sum(reader is not None for reader in readers[x]) > 1
            if x in exposed and x not in converted and is_shared and is_fused(node.op):
                converted[x] = Value()
                nodes.append(Node(ToChannelsLast(x), (converted[x],), node.block))
        op = substitute(node.op, lambda x: converted.get(x, x)) if converted else node.op
        inner = {y: Value() for y in node.outputs if y in exposed and not channels_last}
        nodes.append(Node(op, tuple(inner.get(y, y) for y in node.outputs), node.block))
        nodes += [Node(ToContiguous(x), (y,), node.block) for y, x in inner.items()]
    return segment.with_nodes(nodes)
