"""BiFPN's weighted sums and concatenations, with any convs after them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from agrikern.layers.fusion import Binder, Feature, Step, chain
from agrikern.layers.fusion.weighted import WeightedConcat, WeightedSum
from agrikern.ops import Activation
from agrikern.ops.bifpn import MAX_SOURCES
from agrikern.swap.matchers.parts import constants, part
from agrikern.swap.probe import Kind, prove

OPERATIONS = "_softmax add convolution div empty mul native_batch_norm relu sigmoid silu sum"


class Variant(NamedTuple):
    weights: str
    normalization: str
    eps: float
    activation: str | None  # of a sum; None for a concatenation
    tail: Sequence[str]

    def bind(self, block: Any) -> Step:
        options = part(block, self.weights), self.normalization, self.eps
        join = (
            WeightedSum(*options, Activation(self.activation))
            if self.activation
            else WeightedConcat(*options)
        )
        return chain(join, *(part(block, name) for name in self.tail))


@dataclass(slots=True)
class ByCount(Step):
    """For a block that keeps one vector of weights for each number of inputs."""

    steps: Sequence[Step]
    kind = "bifpn_sum"

    def __call__(self, x: Feature) -> Feature:
        return next(step for step in self.steps if step.accepts(x))(x)

    def accepts(self, x: Feature) -> bool:
        return any(step.accepts(x) for step in self.steps)

    def parts(self) -> Sequence[Step]:
        return self.steps

    def frozen(self, dtype: torch.dtype) -> Step:
        return ByCount([step.frozen(dtype) for step in self.steps])


def _prove_vector(block: nn.Module, method: Callable[..., Any], name: str, count: int) -> Binder:
    tail = [
        key for key, child in block.named_children() if next(child.parameters(), None) is not None
    ]
    conv = next((m for m in block.modules() if isinstance(m, nn.Conv2d)), None)

    def variants(seen: Counter[str]) -> Iterator[Binder]:
        smooth = ["silu"] * bool(seen["silu"] or seen["sigmoid"])
        rectified = ["relu"] * bool(seen["relu"])
        normalizations = (
            ["softmax"]
            if seen["_softmax"]
            else ["linear", *rectified, *smooth]
            if seen["div"]
            else ["none"]
        )
        activations = [None] * bool(seen["cat"]) + ["none", *smooth, *rectified]
        for normalization, eps, activation in product(
            normalizations, constants(block, 1e-4, 0.0), activations
        ):
            yield Variant(name, normalization, eps, activation, tail).bind

    channels = conv.in_channels if conv else 6
    kind = Kind(
        OPERATIONS.split(), lambda batch, height, width: [(batch, channels, height, width)] * count
    )
    return prove(block, method, kind, variants)


def match(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    vectors = dict(block.named_parameters(recurse=False))
    if not vectors or not all(p.ndim == 1 and 2 <= len(p) <= MAX_SOURCES for p in vectors.values()):
        return None
    binders = [_prove_vector(block, method, name, len(p)) for name, p in vectors.items()]
    return binders[0] if len(binders) == 1 else lambda b: ByCount([binder(b) for binder in binders])
