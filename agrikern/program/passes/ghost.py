"""x ‖ depthwise(x), the second half of a Ghost conv, becomes one node where it must be written."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from agrikern.ops.conv import Conv
from agrikern.ops.conv.arguments import Filter, Source
from agrikern.ops.depthwise import taps
from agrikern.ops.depthwise.gated import GatedDepthwise
from agrikern.program.ir import Node, Segment, Value
from agrikern.program.nodes import Add, Concat, InFloat32


def fuse_ghost_convs(segment: Segment, only_summed: bool = False) -> Segment:
    """`only_summed` leaves those that no sum reads, whose halves may stay two sources."""
    readers = segment.readers()
    producers = segment.producers()
    fused: dict[Value, Node | None] = {}  # by the output of the node that it replaces
    for node in segment.nodes:
        if not isinstance(node.op, Concat) or len(node.op.sources) != 2:
            continue
        is_summed = any(reader and isinstance(reader.op, Add) for reader in readers[node.output])
        if only_summed and not is_summed:
            continue
        kept, cheap = node.op.sources
        producer = producers.get(cheap.tensor)
        conv = producer and producer.op
        if (
            producer
            and isinstance(conv, Conv)
            and conv.geometry.is_depthwise(conv.filter.weight)
            and conv.residual is None
            and conv.geometry.stride == (1, 1)
            and [kept, cheap] == [*conv.sources, Source(cheap.tensor)]
            and len(readers[cheap.tensor]) == 1
        ):
            ghost = replace(conv, concat_with_input=True)
            fused[producer.output] = Node(ghost, node.outputs, producer.block)
            fused[node.output] = None
    return segment.with_nodes([x for node in segment.nodes if (x := fused.get(node.output, node))])


def _with_packed_taps(op: Any) -> Any:
    if isinstance(op, InFloat32):
        return InFloat32(_with_packed_taps(op.op))
    if isinstance(op, GatedDepthwise) and isinstance(op.weight, Tensor):
        return replace(op, weight=taps.snapshot(op.weight))
    weight = op.filter.weight if isinstance(op, Conv) else None
    if isinstance(weight, Tensor) and op.geometry.is_depthwise(weight):
        return replace(op, filter=Filter(weight, taps.snapshot(weight), packed_for=taps.SNAPSHOT))
    return op


def pack_taps(segment: Segment) -> Segment:
    """For `freeze` on a GPU: each depthwise weight is packed once."""
    nodes = [replace(node, op=_with_packed_taps(node.op)) for node in segment.nodes]
    return segment.with_nodes(nodes)
