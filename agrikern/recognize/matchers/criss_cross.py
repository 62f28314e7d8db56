"""Criss-cross attention, once or recurrent."""

from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple

from torch import nn

from agrikern.ops.criss_cross import CrissCross
from agrikern.ops.criss_cross.projection import Stacked
from agrikern.program.nodes import PyTorchNode
from agrikern.recognize.matchers.parts import is_pointwise, loose_parameters, modules_of, one_map
from agrikern.recognize.matchers.pieces import Projection
from agrikern.recognize.proposal import Proposal, Proven, Seen
from agrikern.recognize.scope import Scope
from agrikern.runtime.triton_launch import VECTOR, ceil_div

OPERATIONS = """
    _softmax add arange bmm convolution diag_embed eq eye fill full masked_fill mul neg ones
    scalar_tensor sub sum where zeros
"""


class Stack(Stacked, PyTorchNode):
    """It reads no map, so the rules for fused nodes do not apply to it."""


class Variant(NamedTuple):
    convs: tuple[str, ...]  # of the queries, the keys and the values
    depth: int
    gamma: str
    recurrence: int

    def emit(self, scope: Scope, x: Any) -> Any:
        weights = [scope.weight(f"{name}.weight") for name in self.convs]
        biases = [scope.weight(f"{name}.bias") for name in self.convs]
        channels, inputs, _, _ = weights[2].shape
        # Zeros after each query and key change no score, and keep the values in whole vectors.
        depth = self.depth if channels % VECTOR else ceil_div(self.depth, VECTOR) * VECTOR
        rows = depth, depth, channels
        projection = Projection(
            weight=scope.add(Stack(weights, rows), shape=(sum(rows), inputs, 1, 1)),
            bias=scope.add(Stack(biases, rows)) if any(biases) else None,
        )
        for _ in range(self.recurrence):
            qkv = scope.add(projection.applied_to(x))
            x = scope.add(CrissCross((qkv,), depth, scope.weight(self.gamma), residual=x))
        return x


def match(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    convs = modules_of(block, nn.Conv2d)
    loose = loose_parameters(block, convs)
    is_shaped = len(convs) == 3 and [p.numel() for p in loose.values()] == [1]
    if arity or not is_shaped or not all(map(is_pointwise, convs.values())):
        return
    (gamma,) = loose
    channels = next(iter(convs.values())).in_channels

    def variants(seen: Seen) -> Iterator[Proven]:
        recurrence = seen.operations["_softmax"]
        for names in permutations(convs):
            query, key, value = (convs[name].out_channels for name in names)
            if query == key and value == channels and recurrence:
                yield Proven("criss_cross", Variant(names, query, gamma, recurrence).emit)

    yield Proposal(OPERATIONS, one_map(channels), variants)
