"""Detect's convs may pad their channels to whole vectors, since their readers take a slice."""

from dataclasses import replace

from agrikern.ops.conv import Conv
from agrikern.ops.decode import DecodeBoxes, anchor_major
from agrikern.program.ir import Node, Segment
from agrikern.program.nodes import Call


def _reorders_anchors(reader: Node | None) -> bool:
    op = reader and reader.op
    return isinstance(op, DecodeBoxes) or (isinstance(op, Call) and op.function is anchor_major)


def pad_head_channels(segment: Segment) -> Segment:
    readers = segment.readers()

    def padded(node: Node) -> Node:
        if isinstance(node.op, Conv) and all(
            map(_reorders_anchors, readers[node.output] or [None])
        ):
            return replace(node, op=replace(node.op, pads_channels=True))
        return node

    return segment.with_nodes(list(map(padded, segment.nodes)))
