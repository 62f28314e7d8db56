"""A program: a flat list of nodes over values. It holds no shape of a map, and no live tensor."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch


class Refusal(Exception):
    """A block runs its own code, for this reason."""


@dataclass(eq=False, slots=True)
class Value:
    """A tensor or a module that exists at run time. Each is defined once."""

    name: str = ""  # of a weight, its path from the program's module
    shape: torch.Size | None = None  # known where it follows from the weights alone
    is_weight: bool = False  # a parameter, a buffer, or computed from those alone


Operand = Any  # a Value, where an operation's field is typed as the tensor that it stands for
SELF = Value("self")  # the program's own module


@dataclass(slots=True)
class Node:
    op: Any  # an Operation whose tensors are Values, or an Opaque
    outputs: tuple[Value, ...]
    block: str = ""  # the path of the module that it came from

    @classmethod
    def computing_weight(cls, op: Any, block: str) -> "Node":
        return cls(op, (Value(is_weight=True),), block)

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    @property
    def inputs(self) -> list[Operand]:
        return [x for x in self.op.operands() if type(x) is Value]


@dataclass(slots=True)
class Program:
    nodes: list[Node]
    inputs: list[Value]
    result: Any  # a Value, or lists and tuples of them
    weights: dict[Value, int] = field(default_factory=dict)  # each one's place in the guard


@dataclass(slots=True)
class Segment:
    """The nodes between two opaque ones. Passes work on one segment at a time."""

    nodes: list[Node]
    outputs: set[Value]  # that later segments, opaque nodes or the caller read

    def with_nodes(self, nodes: Sequence[Node]) -> "Segment":
        return Segment(list(nodes), self.outputs)

    def producers(self) -> dict[Operand, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def readers(self) -> dict[Operand, list[Node | None]]:
        """One entry for each read. None stands for the code after the segment."""
        readers: dict[Operand, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                readers[value].append(node)
        for value in self.outputs:
            readers[value].append(None)
        return readers


def substitute(tree: Any, change: Callable[[Value], Any]) -> Any:
    """A copy of an op, or of lists and tuples, with `change` applied to each Value."""
    cls = type(tree)
    if cls is Value:
        return change(tree)
    if cls is list or cls is tuple:
        return cls([substitute(x, change) for x in tree])
    if isinstance(tree, tuple) and hasattr(cls, "_make"):
        return cls._make([substitute(x, change) for x in tree])
    if is_dataclass(cls):
        return replace(
            tree, **{f.name: substitute(getattr(tree, f.name), change) for f in fields(tree)}
        )
    return tree


def leaves(tree: Any) -> Iterator[Any]:
    """Of nested lists and tuples."""
    if type(tree) in (list, tuple):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree
