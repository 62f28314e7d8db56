"""Any block that only wires its children: in series, through concatenations and through sums.

That covers Conv, Bottleneck, C3, SPP, SPPF, SPPCSPC, RepConv, MP and Concat under any names.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import nn

from agrikern.layers.fusion import Binder, Branches, Concatenate, Pyramid, Refusal, Sum, chain
from agrikern.swap.trace import Node, Trace, child_at, trace

Member = Callable[[Any], Any]  # gives one of chain's members for a block


def match(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    if not block._modules:
        record = trace(block, method, "inputs")
        is_concat = record.result.op == "cat" and record.result.inputs == (record.nodes[0],)
        return (lambda _: Concatenate()) if is_concat else None
    record = trace(block, method)
    compiler = _Compiler(block, record)
    binder = compiler.between(record.nodes[0], record.result)
    if compiler.calls != [node for node in record.nodes if node.op == "call"]:
        raise Refusal("its branches share or drop a result")
    return binder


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
            if node.op == "list":
                raise Refusal("it passes or returns a list")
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
