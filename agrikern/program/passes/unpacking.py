"""`q, k, v = x.split(...)` becomes one node with three outputs.

A native sequence follows tensors from node to node, and would end at a tuple of them.
"""

import functools
from dataclasses import replace
from typing import Any

from agrikern.program.ir import Node, Segment
from agrikern.program.traced import Template, View


def _followed_by(unpack: Template, split: Template) -> Template:
    @functools.wraps(split.function)
    def parts(*args: Any, **kwargs: Any) -> Any:
        return unpack(split.function(*args, **kwargs))

    return Template(parts, split.args, split.kwargs)


def _is_unpack(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, View) and node.op.template.name == "unpack"


def unpack_at_once(segment: Segment) -> Segment:
    readers = segment.readers()
    merged: set[int] = set()
    nodes = []
    for node in segment.nodes:
        if id(node) in merged:
            continue
        is_view = isinstance(node.op, View) and len(node.outputs) == 1
        reads: list[Any] = readers[node.output] if is_view else []
        if len(reads) == 1 and _is_unpack(reads[0]):
            (unpack,) = reads
            merged.add(id(unpack))
            template = _followed_by(unpack.op.template, node.op.template)
            node = Node(replace(node.op, template=template), unpack.outputs, node.block)
        nodes.append(node)
    return segment.with_nodes(nodes)
