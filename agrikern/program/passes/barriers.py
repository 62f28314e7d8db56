"""Ends a span after each map that other code sees and that the program also reads.

A hook on that map, or `autograd.grad`, must get its whole gradient. Within one graph, the share
from the program's own readers would never pass through the tensor that the other code holds.
ultralytics' heads return their inputs in this way.
"""

from dataclasses import replace
from typing import Any

from agrikern.program.ir import Node, Program, Value, leaves
from agrikern.program.nodes import Opaque


def barrier(_: Any) -> None:
    pass


def _is_observed(node: Node) -> bool:
    return isinstance(node.op, Opaque) and node.op.is_observed


def insert_barriers(program: Program) -> Program:
    visible = set(leaves(program.result))
    visible.update(x for node in filter(_is_observed, program.nodes) for x in node.inputs)
    backwards = []
    read_in_span: set[Value] = set()
    for node in reversed(program.nodes):
        if _is_observed(node):
            read_in_span = set()
        else:
            if shared := [y for y in node.outputs if y in visible and y in read_in_span]:
                op = Opaque(barrier, (shared,), is_observed=True)
                backwards.append(Node(op, (Value(),), node.block))
                read_in_span = set()
            read_in_span.update(node.inputs)
        backwards.append(node)
    return replace(program, nodes=backwards[::-1])
