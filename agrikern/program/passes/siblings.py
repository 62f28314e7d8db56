"""For `freeze` on a GPU: 1×1 convs of the same sources become one, as C3's first two do.

That saves a launch and a read of the input. Each result is then a slice of channels.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.conv import Conv
from agrikern.ops.conv.arguments import Filter
from agrikern.program.ir import Node, Segment, Value
from agrikern.program.nodes import Split
from agrikern.runtime.triton_launch import VECTOR


def _reads_a_slice(reader: Node | None, value: Value) -> bool:
    """In place. cuDNN would copy it."""
    op: Any = reader and reader.op
    if not isinstance(op, Conv):
        return False
    if all(source.tensor is not value for source in op.sources):  # as a residual
        return True
    return op.geometry.is_pointwise(op.filter.weight) or op.geometry.is_depthwise(op.filter.weight)


def _family(conv: Any) -> tuple[Any, ...] | None:
    """What siblings have in common. None for an op that can have none."""
    if not isinstance(conv, Conv) or not isinstance(weight := conv.filter.weight, Tensor):
        return None
    is_plain = conv.norm is None and conv.residual is None and conv.gate is None
    if not is_plain or not conv.geometry.is_pointwise(weight) or len(weight) % VECTOR:
        return None
    sources = tuple((x, upsample, id(scale)) for x, upsample, scale in conv.sources)
    return sources, conv.activation, conv.bias is None, weight.shape[1], weight.dtype


def _merged(siblings: list[Node]) -> list[Node]:
    first = siblings[0]
    weights = [node.op.filter.weight for node in siblings]
    bias = None if first.op.bias is None else torch.cat([node.op.bias for node in siblings])
    wide = Value()
    conv = replace(first.op, filter=Filter(torch.cat(weights)), bias=bias)
    split = Split(wide, tuple(map(len, weights)))
    outputs = tuple(node.output for node in siblings)
    return [Node(conv, (wide,), first.block), Node(split, outputs, first.block)]


def merge_siblings(segment: Segment) -> Segment:
    readers = segment.readers()
    groups: dict[Any, list[Node]] = {}
    for place, node in enumerate(segment.nodes):
        family = _family(node.op)
        can_merge = family and all(_reads_a_slice(x, node.output) for x in readers[node.output])
        groups.setdefault(family if can_merge else place, []).append(node)
    parts = [group if len(group) == 1 else _merged(group) for group in groups.values()]
    return segment.with_nodes([node for part in parts for node in part])
