"""A sum goes into the epilogue of the term that is computed last."""

from dataclasses import replace
from operator import add

from agrikern.ops.conv import Conv
from agrikern.ops.norm_act import NormAct
from agrikern.program.ir import Node, Segment, Value
from agrikern.program.nodes import Add, add_to_first, add_to_second


def fuse_residuals(segment: Segment) -> Segment:
    readers = segment.readers()
    nodes: list[Node] = []
    places: dict[Value, int] = {}
    for node in segment.nodes:
        place = len(nodes)
        nodes.append(node)
        if type(node.op) is Add:
            residual, last = sorted(node.inputs, key=lambda term: places.get(term, -1))
            head = nodes[places[last]].op if last in places and len(readers[last]) == 1 else None
            if isinstance(head, Conv | NormAct) and head.residual is None:
                in_place = add_to_first if last is node.op.first else add_to_second
                fused = replace(
                    head, residual=residual, add=in_place if node.op.keeps_dtype else add
                )
                nodes.pop()
                place = places[last]
                nodes[place] = Node(fused, node.outputs, nodes[place].block)
        places.update(dict.fromkeys(node.outputs, place))
    return segment.with_nodes(nodes)
