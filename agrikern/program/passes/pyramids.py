"""Max pools of one map that are concatenated, as in SPP and SPPF, become one node."""

from dataclasses import replace
from typing import Any

from agrikern.ops.conv.arguments import Source
from agrikern.ops.pyramid import PyramidPool
from agrikern.program.ir import Node, Segment, Value
from agrikern.program.nodes import Concat


def fuse_pyramids(segment: Segment) -> Segment:
    readers = segment.readers()
    producers = segment.producers()
    nodes: list[Node] = []
    for node in segment.nodes:
        sources = node.op.sources if isinstance(node.op, Concat) else ()
        levels = [source.tensor for source in sources]
        pools: list[Any] = [producers.get(level) for level in levels[1:]]
        is_pyramid = (
            len(pools) > 1
            and sources == list(map(Source, levels))
            and all(pool and isinstance(pool.op, PyramidPool) for pool in pools)
        )
        if is_pyramid:
            inputs = [pool.op.x for pool in pools]
            cascade = inputs == levels[:-1]
            is_private = all(len(readers[x]) == 1 + inputs.count(x) for x in levels[1:])
            if is_private and (cascade or inputs == levels[:1] * len(pools)):
                sizes = tuple(pool.op.sizes[0] for pool in pools)
                pooled: Any = Value()
                nodes = [other for other in nodes if other.output not in levels[1:]]
                nodes.append(Node(PyramidPool(levels[0], sizes, cascade), (pooled,), node.block))
                node = replace(node, op=Concat([sources[0], Source(pooled)]))
        nodes.append(node)
    return segment.with_nodes(nodes)
