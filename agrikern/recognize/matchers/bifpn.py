"""BiFPN's weighted sums and concatenations, with any convs after them."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from torch import nn

from agrikern.ops.activation import Activation
from agrikern.ops.bifpn import MAX_SOURCES, WeightedSum, Weighting
from agrikern.ops.conv.arguments import Source
from agrikern.program.nodes import Concat
from agrikern.program.passes.shares import Shares
from agrikern.recognize.matchers.parts import constants
from agrikern.recognize.proposal import Proposal, Proven, Seen
from agrikern.recognize.scope import Scope

OPERATIONS = "_softmax add convolution div empty mul native_batch_norm relu sigmoid silu sum"


class Variant(NamedTuple):
    weights: str
    normalization: str
    eps: float
    activation: str | None  # of a sum; None for a concatenation
    tail: list[str]

    def emit(self, scope: Scope, maps: list[Any]) -> Any:
        weights = scope.weight(self.weights)
        if self.activation:
            weighting = Weighting(self.normalization, self.eps, Activation(self.activation))
            y = scope.add(WeightedSum(list(map(Source, maps)), weights, weighting))
        else:
            shares = Shares(weights, self.normalization, self.eps)
            scales = scope.add_several(shares, count=len(maps))
            y = scope.add(Concat([Source(x, scale=s) for x, s in zip(maps, scales, strict=True)]))
        for name in self.tail:
            y = scope.call(name, y)
        return y


def _variants(block: nn.Module, vector: str, seen: Seen) -> Iterator[Proven]:
    counts = seen.operations
    tail = [
        name for name, child in block.named_children() if next(child.parameters(), None) is not None
    ]
    smooth = ["silu"] if counts["silu"] or counts["sigmoid"] else []
    rectified = ["relu"] if counts["relu"] else []
    normalizations = ["linear", *rectified, *smooth] if counts["div"] else ["none"]
    activations = [*[None] * bool(counts["cat"]), "none", *smooth, *rectified]
    for normalization, eps, activation in product(
        ["softmax"] if counts["_softmax"] else normalizations,
        constants(block, 1e-4, 0.0),
        activations,
    ):
        variant = Variant(vector, normalization, eps, activation, tail)
        yield Proven("bifpn_sum" if activation else "bifpn_concat", variant.emit)


def match(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    """A block may keep one vector of weights for each number of inputs."""
    vectors = dict(block.named_parameters(recurse=False))
    if not arity or not all(p.ndim == 1 and 2 <= len(p) <= MAX_SOURCES for p in vectors.values()):
        return
    conv = next((m for m in block.modules() if isinstance(m, nn.Conv2d)), None)
    channels = conv.in_channels if conv else 6
    for name, vector in vectors.items():
        if len(vector) == arity:
            yield Proposal(
                OPERATIONS,
                lambda batch, height, width: [(batch, channels, height, width)] * arity,
                partial(_variants, block, name),
            )
