"""Decides which views and in-place writes other code could notice. Those stay as they are."""

from dataclasses import replace
from typing import Any

from agrikern.program.ir import Node, Value, leaves, substitute
from agrikern.program.nodes import Call, Concat, Opaque, Split
from agrikern.program.traced import Query, View


def _sizes(nodes: list[Node]) -> set[Value]:
    return {x for node in nodes if isinstance(node.op, Query) for x in node.outputs}


def _aliases(x: Value, nodes: list[Node]) -> set[Value]:
    """The values that these nodes may have made to share memory with x, and x."""
    sizes = _sizes(nodes)
    views = [{*n.inputs, *n.outputs} - sizes for n in nodes if isinstance(n.op, Split | View)]
    group = {x}
    while joined := [view for view in views if view & group and not view <= group]:
        group.update(*joined)
    return group


def _renamed(tree: Any, old: Value, new: Value) -> Any:
    return substitute(tree, lambda value: new if value is old else value)


def without_unseen_writes(
    nodes: list[Node], inputs: list[Value], result: Any
) -> tuple[list[Node], Any]:
    """A write to a view becomes a pure op if nothing reads its other aliases later."""
    nodes = list(nodes)
    for i in range(len(nodes)):
        write = nodes[i].op
        if not isinstance(write, Opaque) or write.pure is None:
            continue
        target = write.arguments[0]
        group = _aliases(target, nodes[:i])
        opaque = [node for node in nodes[:i] if isinstance(node.op, Opaque)]
        outside = {*inputs, *(x for node in opaque for x in (*node.inputs, *node.outputs))}
        read_later = {*leaves(result), *(x for node in nodes[i + 1 :] for x in node.inputs)}
        if any(x.is_weight or x in outside or (x in read_later and x is not target) for x in group):
            continue
        written = Value()
        nodes[i] = Node(write.pure, (written,), nodes[i].block)
        nodes[i + 1 :] = [replace(n, op=_renamed(n.op, target, written)) for n in nodes[i + 1 :]]
        result = _renamed(result, target, written)
    return nodes, result


def with_visible_views(nodes: list[Node], results: set[Value]) -> list[Node]:
    """A view becomes opaque if other code gets its input or its result, so that it stays one."""
    visible = results | {x for n in nodes if isinstance(n.op, Opaque) for x in n.inputs}
    sizes = _sizes(nodes)
    nodes = list(nodes)
    while found := [
        i
        for i, node in enumerate(nodes)
        if isinstance(node.op, Split | View)
        and not visible.isdisjoint({*node.inputs, *node.outputs} - sizes)
    ]:
        for i in found:
            view = nodes[i]
            visible.update(view.inputs, view.outputs)
            function = view.op.template if isinstance(view.op, View) else view.op.reference
            nodes[i] = Node(Opaque(function, view.op.operands()), view.outputs, view.block)
    return nodes


def with_copies_before_writes(nodes: list[Node]) -> list[Node]:
    """A conv saves a concatenation's parts for backward, so one that is written later is copied."""
    written: set[Value] = set()
    result = []
    for i, node in reversed(list(enumerate(nodes))):
        if isinstance(node.op, Opaque) and node.op.pure is not None:
            written |= _aliases(node.inputs[0], nodes[:i])
        elif isinstance(node.op, Concat) and not written.isdisjoint(node.inputs):
            node = replace(node, op=Call(node.op.reference, node.op.operands()))
        result.append(node)
    return result[::-1]
