"""A conv may overwrite its result's gradient if only convs read that result.

Each of those makes a new gradient, which no hook can see. A sum hands one tensor to both its terms.
"""

from dataclasses import replace

from agrikern.ops.conv import Conv
from agrikern.program.ir import Node, Segment, Value


def _gives_new_gradient(reader: Node | None, value: Value) -> bool:
    return reader is not None and isinstance(reader.op, Conv) and reader.op.residual is not value


def mark_owned_gradients(segment: Segment) -> Segment:
    readers = segment.readers()

    def marked(node: Node) -> Node:
        if not isinstance(node.op, Conv) or node.op.residual is not None:
            return node
        y = node.outputs[0]
        is_owned = all(_gives_new_gradient(reader, y) for reader in readers[y])
        return replace(node, op=replace(node.op, owns_gradient=is_owned))

    return segment.with_nodes(list(map(marked, segment.nodes)))
