"""x ‖ depthwise(x), the second half of a Ghost conv, becomes one node."""

from dataclasses import replace

from agrikern.ops.conv import Conv
from agrikern.ops.conv.arguments import Source
from agrikern.program.ir import Node, Segment, Value
from agrikern.program.nodes import Concat


def fuse_ghost_convs(segment: Segment) -> Segment:
    readers = segment.readers()
    producers = segment.producers()
    fused: dict[Value, Node | None] = {}  # by the output of the node that it replaces
    for node in segment.nodes:
        if not isinstance(node.op, Concat) or len(node.op.sources) != 2:
            continue
        kept, cheap = node.op.sources
        producer = producers.get(cheap.tensor)
        conv = producer and producer.op
        if (
            producer
            and isinstance(conv, Conv)
            and conv.geometry.is_depthwise(conv.filter.weight)
            and conv.geometry.stride == (1, 1)
            and [kept, cheap] == [*conv.sources, Source(cheap.tensor)]
            and len(readers[cheap.tensor]) == 1
        ):
            ghost = replace(conv, concat_with_input=True)
            fused[producer.output] = Node(ghost, node.outputs, producer.block)
            fused[node.output] = None
    return segment.with_nodes([x for node in segment.nodes if (x := fused.get(node.output, node))])
