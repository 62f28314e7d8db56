"""Concatenations and upsamples become lists of sources, which kernels read in place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agrikern.ops.bifpn import WeightedSum
from agrikern.ops.conv import Conv, phases
from agrikern.ops.conv.arguments import Source
from agrikern.program.ir import Node, Operand, Segment, Value
from agrikern.program.nodes import Concat


def _can_read(reader: Node | None, value: Value, parts: Sequence[Source]) -> bool:
    """Whether a node could read these parts wherever it reads their concatenation."""
    op: Any = reader and reader.op
    if reader is None or not isinstance(op, Conv | Concat | WeightedSum):
        return False
    reads = [source for source in op.sources if source.tensor is value]
    if len(reads) < reader.inputs.count(value):  # as a residual
        return False
    is_upsampled = any(part.upsample for part in parts)
    is_scaled = any(part.scale is not None for part in parts)
    if any(
        (read.upsample and is_upsampled) or (read.scale is not None and is_scaled) for read in reads
    ):
        return False
    is_one_upsample = len(parts) == 1 and not is_scaled
    if isinstance(op, Conv) and not op.geometry.is_pointwise(op.filter.weight):
        return is_one_upsample and phases.applies(op.filter.weight, op.geometry)
    return is_one_upsample or not isinstance(op, WeightedSum)


def _expanded(source: Source, parts: Sequence[Source] | None) -> list[Source]:
    if parts is None:
        return [source]
    return [
        Source(x, upsample or source.upsample, source.scale if scale is None else scale)
        for x, upsample, scale in parts
    ]


def read_sources_in_place(segment: Segment) -> Segment:
    """A concatenation is written only if one of its readers cannot read its parts."""
    readers = segment.readers()
    unwritten: dict[Operand, Sequence[Source]] = {}
    nodes = []
    for node in segment.nodes:
        op = node.op
        if isinstance(op, Conv | Concat | WeightedSum):
            sources = [x for s in op.sources for x in _expanded(s, unwritten.get(s.tensor))]
            op = replace(op, sources=sources)
        if isinstance(op, Concat) and all(
            _can_read(reader, node.output, op.sources) for reader in readers[node.output]
        ):
            unwritten[node.output] = op.sources
        else:
            nodes.append(replace(node, op=op))
    return segment.with_nodes(nodes)
