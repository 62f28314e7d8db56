"""In training, readers save the recipe of a map instead of the map. See `ops/recompute.py`."""

from dataclasses import replace
from typing import Any

from agrikern.ops.atrous import SwitchableAtrous
from agrikern.ops.conv import Conv
from agrikern.ops.max_pool import MaxPool
from agrikern.ops.nam_gate import Nam
from agrikern.ops.norm_act import NormAct
from agrikern.program.ir import Node, Segment, Value


def _can_offer(op: Any) -> bool:
    if isinstance(op, Conv | NormAct):
        return op.residual is None
    return isinstance(op, Nam | SwitchableAtrous)


def _saved_maps(op: Any) -> list[Any]:
    """Those for which it takes a recipe."""
    if isinstance(op, Conv):
        return [source.tensor for source in op.sources]
    return [op.x] if isinstance(op, NormAct | Nam | MaxPool) else []


def recompute_maps(segment: Segment) -> Segment:
    """Not a map that leaves the segment: other code may change it unseen."""
    saved = {x for node in segment.nodes for x in _saved_maps(node.op)} - segment.outputs
    recipes: dict[Value, Value] = {}
    nodes = []
    for node in segment.nodes:
        op = node.op
        outputs = node.outputs
        known = [recipes.get(x) for x in _saved_maps(op)]
        if any(known):
            op = (
                replace(op, recipes=known) if isinstance(op, Conv) else replace(op, recipe=known[0])
            )
        if node.output in saved and _can_offer(op):
            recipes[node.output] = Value()
            op = replace(op, returns_recipe=True)
            outputs = (node.output, recipes[node.output])
        nodes.append(Node(op, outputs, node.block))
    return segment.with_nodes(nodes)
