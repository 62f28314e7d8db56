"""Any block that only wires its children: in series, and through splits, concatenations and sums.

That covers Conv, Bottleneck, C3, C2f, SPP, SPPF, SPPCSPC, RepConv, MP and Concat under any names.
"""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import nn

from agrikern.layers.fusion import Binder, Branches, Concatenate, Pyramid, Refusal, Sum, chain
from agrikern.layers.fusion.loop import Graph
from agrikern.layers.fusion.wiring import Add, Part, Split
from agrikern.swap.trace import Node, Trace, child_at, trace

Member = Callable[[Any], Any]  # gives one of chain's members for a block
JOINS = {"cat": Concatenate, "add": Add}


def match(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    if not block._modules:
        record = trace(block, method, "inputs")
        is_concat = record.result.op == "cat" and record.result.inputs == (record.nodes[0],)
        return (lambda _: Concatenate()) if is_concat else None
    record = trace(block, method)
    if any(node.op == "list" for node in record.nodes):
        raise Refusal("it passes or returns a list")
    if not any(node.op == "split" for node in record.nodes):
        compiler = _Compiler(block, record)
        binder = compiler.between(record.nodes[0], record.result)
        if compiler.calls == [node for node in record.nodes if node.op == "call"]:
            return binder
    return _graph(record)


def _graph(record: Trace) -> Binder:
    """For branches that share results, as in C2f and ELAN: each node is a row of a layer loop."""
    readers = Counter(x for node in record.nodes for x in node.inputs)
    if record.result is not record.nodes[-1] or not all(
        readers[node] or node.op == "part" for node in record.nodes[:-1]
    ):
        raise Refusal("its branches drop a result")
    rows: list[list[Node]] = []  # calls in series share a row, so that they fuse
    for node in record.nodes[1:]:
        if node.op == "split" and (readers[node.inputs[0]] > 1 or node.inputs[0].op == "input"):
            raise Refusal("it splits a tensor that is read elsewhere")
        if (
            node.op == "call"
            and rows
            and node.inputs[0] is rows[-1][-1]
            and readers[node.inputs[0]] == 1
        ):
            rows[-1].append(node)
        else:
            rows.append([node])
    row_of = {record.nodes[0]: -1} | {nodes[-1]: row for row, nodes in enumerate(rows)}
    routes = [
        tuple(row_of[x] for x in first.inputs) if first.op in JOINS else row_of[first.inputs[0]]
        for first, *_ in rows
    ]

    def member(block: nn.Module, node: Node) -> Any:
        if node.op == "call":
            return child_at(block, node.path)
        return (
            JOINS[node.op]()
            if node.op in JOINS
            else {"split": Split, "part": Part}[node.op](node.sizes)
        )

    return lambda block: Graph(
        [chain(*(member(block, node) for node in row)) for row in rows], routes
    )


def _terms(node: Node) -> list[Node]:
    if node.op == "add":
        return [term for x in node.inputs for term in (_terms(x) if x.op == "add" else [x])]
    return list(node.inputs)


class _Compiler:
    """Turns a series-parallel trace into a binder, and lists the calls that the binder makes."""

    def __init__(self, block: nn.Module, record: Trace) -> None:
        self.block = block
        self.calls: list[Node] = []
        # Each node's ancestors that lie on every path to it, nearest last, and the node itself.
        self.spines: dict[Node, list[Node]] = {}
        for node in record.nodes:
            spines = [self.spines[x] for x in _terms(node)]
            shared = [x for x in spines[0] if all(x in spine for spine in spines)] if spines else []
            self.spines[node] = [*shared, node]

    def between(self, start: Node, end: Node) -> Binder:
        spine = self.spines[end]
        members = [self._member(*pair) for pair in pairwise(spine[spine.index(start) :])]
        return lambda block: chain(*[member(block) for member in members])

    def _member(self, fork: Node, node: Node) -> Member:
        if node.op == "call":
            self.calls.append(node)
            return lambda block: child_at(block, node.path)
        parts = _terms(node)
        if node.op == "cat" and (pyramid := self._pyramid(fork, parts)):
            return pyramid
        # Branches run in the order in which the block ran them.
        ran = sorted(range(len(parts)), key=lambda i: parts[i].index)
        branches = [self.between(fork, parts[i]) for i in ran]
        if node.op == "add":
            return lambda block: Sum([branch(block) for branch in branches])
        order = [ran.index(i) for i in range(len(parts))]
        return lambda block: Branches([branch(block) for branch in branches], order)

    def _pyramid(self, fork: Node, parts: list[Node]) -> Member | None:
        first, *pools = parts
        if first is not fork or not pools or not all(self._is_pool(pool) for pool in pools):
            return None
        inputs = [pool.inputs[0] for pool in pools]
        cascade = inputs == parts[:-1]
        if not cascade and inputs != [fork] * len(pools):
            return None
        self.calls += sorted(pools, key=lambda pool: pool.index)
        return lambda block: Pyramid.of([child_at(block, pool.path) for pool in pools], cascade)

    def _is_pool(self, node: Node) -> bool:
        return node.op == "call" and type(child_at(self.block, node.path)) is nn.MaxPool2d
