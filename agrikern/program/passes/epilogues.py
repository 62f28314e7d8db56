"""A norm and an activation go into the conv, norm or SAC before them."""

from dataclasses import replace

from agrikern.ops.activation import IDENTITY
from agrikern.ops.atrous import SwitchableAtrous
from agrikern.ops.conv import Conv
from agrikern.ops.norm_act import NormAct
from agrikern.program.ir import Node, Operand, Segment


def fuse_epilogues(segment: Segment) -> Segment:
    readers = segment.readers()
    nodes: list[Node] = []
    places: dict[Operand, int] = {}
    for node in segment.nodes:
        tail = node.op
        place = places.get(tail.x) if type(tail) is NormAct and len(readers[tail.x]) == 1 else None
        head = None if place is None else nodes[place].op
        if (
            place is not None
            and isinstance(head, Conv | NormAct | SwitchableAtrous)
            and head.activation == IDENTITY
            and not (head.norm and tail.norm)
        ):
            fused = replace(head, norm=head.norm or tail.norm, activation=tail.activation)
            nodes[place] = Node(fused, node.outputs, nodes[place].block)
        else:
            place = len(nodes)
            nodes.append(node)
        places[node.output] = place
    return segment.with_nodes(nodes)
