"""At inference NAM is a table of three rows, which goes into the epilogue of the conv before it."""

from dataclasses import replace
from typing import Any

from agrikern.ops.conv import Conv, phases
from agrikern.ops.nam_gate import Nam, gate_table
from agrikern.program.ir import Node, Segment
from agrikern.program.nodes import Call


def _takes_gate(conv: Any, channels: int) -> bool:
    if not isinstance(conv, Conv) or conv.residual is not None or conv.gate is not None:
        return False
    weight = conv.filter.weight
    return (
        weight.shape[0] == channels
        and not (conv.norm and conv.norm.uses_batch_statistics)
        and not conv.geometry.is_depthwise(weight)
        and not phases.applies(weight, conv.geometry)
    )


def fuse_gates(segment: Segment) -> Segment:
    readers = segment.readers()
    nodes: list[Node] = []
    for node in segment.nodes:
        nam = node.op
        if not isinstance(nam, Nam) or nam.norm.uses_batch_statistics:
            nodes.append(node)
            continue
        norm: Any = nam.norm
        table = Node.computing_weight(Call(gate_table, norm.tensors, {"eps": norm.eps}), node.block)
        place = next((i for i, other in enumerate(nodes) if other.output is nam.x), None)
        if (
            place is not None
            and len(readers[nam.x]) == 1
            and _takes_gate(nodes[place].op, norm.weight.shape[0])
        ):
            gated = replace(nodes[place].op, gate=table.output)
            nodes[place : place + 1] = [table, Node(gated, node.outputs, nodes[place].block)]
        else:
            nodes += [table, replace(node, op=replace(nam, table=table.output))]
    return segment.with_nodes(nodes)
