"""Collects a program's nodes, and gives in-place writes their meaning."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from agrikern.program.aliases import (
    with_copies_before_writes,
    with_visible_views,
    without_unseen_writes,
)
from agrikern.program.ir import Node, Program, Refusal, Value, leaves, substitute
from agrikern.program.nodes import Opaque, Split
from agrikern.program.traced import Traced, View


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
            self.add(replace(in_place, pure=op), block, count=0)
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
        nodes, result = without_unseen_writes(self.nodes, self.inputs, self.current(result))
        nodes = with_visible_views(with_copies_before_writes(nodes), set(leaves(result)))
        return Program(nodes, self.inputs, result, self.weights)
