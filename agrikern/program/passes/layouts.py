"""Maps stay channels-last between nodes, and other code sees them as the plain model holds them."""

from typing import Any

from agrikern.ops.conv import Conv
from agrikern.program.ir import Node, Program, Segment, Value, substitute
from agrikern.program.nodes import ToChannelsLast, ToContiguous, is_fused
from agrikern.program.traced import Query, View


def held_contiguous(program: Program, channels_last: bool, weights_last: bool) -> set[Value]:
    """The values that the plain model may hold in NCHW."""
    contiguous: set[Value] = set()
    for node in program.nodes:
        is_reshaped = isinstance(node.op, View) or not contiguous.isdisjoint(node.inputs)
        is_reset = weights_last and isinstance(node.op, Conv)
        if not (channels_last or weights_last) or (is_reshaped and not is_reset):
            contiguous.update(() if isinstance(node.op, Query) else node.outputs)
    return contiguous


def convert_layouts(
    segment: Segment, exposed: set[Value], contiguous: set[Value], with_gradients: bool
) -> Segment:
    """`exposed` are the values that other code gives or gets, and `contiguous` those in NCHW.

    With gradients, every reader of such a value reads the very tensor that the other code sees, so
    that its gradient is whole.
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
        inner = {y: Value() for y in node.outputs if y in contiguous}
        nodes.append(Node(op, tuple(inner.get(y, y) for y in node.outputs), node.block))
        nodes += [Node(ToContiguous(x), (y,), node.block) for y, x in inner.items()]
        if not with_gradients:
            converted.update(inner)
    return segment.with_nodes(nodes)
