"""Collects a program's nodes, and gives in-place writes their meaning."""

from agrikern.program.traced import Query, Traced, View
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from agrikern.program.ir import Node, Program, Refusal, Value, leaves, substitute
from agrikern.program.nodes import Opaque, Split


class Builder:
    def __init__(self, input_count: int) -> None:
        self.inputs = [Value() for _ in range(input_count)]
        self.nodes: list[Node] = []
        self.weights: dict[Value, int] = {}
        self._overwritten: dict[Value, Value] = {}  # what each now holds
        self._shared = set(self.inputs)  # with code outside the program, or with a view

    def current(self, tree: Any) -> Any:
        """What these values hold by now."""

        def latest(value: Value) -> Value:
            while value in self._overwritten:
                value = self._overwritten[value]
            return value

        return substitute(tree, latest) if self._overwritten else tree

    def add(self, op: Any, block: str, count: int = 1, shape: Any = None) -> tuple[Value, ...]:
        """Appends a node with `count` outputs. `shape` is for one that follows from the weights."""
        node = Node(self.current(op), (), block)
        is_weight = not isinstance(op, Opaque | Traced) and all(x.is_weight for x in node.inputs)
        size = None if shape is None else torch.Size(shape)
        node.outputs = tuple(Value(shape=size, is_weight=is_weight) for _ in range(count))
        if isinstance(op, Opaque | Split | View):
            self._shared.update(node.inputs, node.outputs)
        self.nodes.append(node)
        return node.outputs

    def overwrite(self, x: Value, op: Any, in_place: Opaque, block: str) -> Value:
        """x becomes what `op` gives.

        Where only the program sees x, its later readers get the new value, and nothing is written.
        Otherwise `in_place` does the write.
        """
        x = self.current(x)
        if x in self._shared:
            self.add(in_place, block, count=0)
            return x
        (self._overwritten[x],) = self.add(op, block)
        return self._overwritten[x]

    def is_shared(self, x: Value) -> bool:
        return self.current(x) in self._shared

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back what was added if the block raises Refusal."""
        count = len(self.nodes)
        overwritten = dict(self._overwritten)
        try:
            yield
        except Refusal:
            del self.nodes[count:]
            self._overwritten = overwritten
            raise

    def finish(self, result: Any) -> Program:
        result = self.current(result)
        nodes = _with_visible_views(self.nodes, set(leaves(result)))
        return Program(nodes, self.inputs, result, self.weights)


def _with_visible_views(nodes: list[Node], results: set[Value]) -> list[Node]:
    """A view becomes opaque if other code gets its input or its result, so that it stays one."""
    visible = results | {x for n in nodes if isinstance(n.op, Opaque) for x in n.inputs}
    sizes = {x for node in nodes if isinstance(node.op, Query) for x in node.outputs}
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
