"""A BiFPN concatenation's weights are normalised and go into a conv's filter, in one node."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from agrikern.ops.bifpn.filters import ScaledFilter
from agrikern.ops.bifpn.reference import normalize
from agrikern.ops.conv import Conv
from agrikern.ops.conv.arguments import Filter
from agrikern.program.ir import Node, Segment, Value
from agrikern.program.nodes import PyTorchNode


@dataclass
class Shares(PyTorchNode):
    """The normalised weights, as one value each."""

    weights: Any
    normalization: str
    eps: float

    def operands(self) -> tuple[Any, ...]:
        return (self.weights,)

    def reference(self, weights: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return normalize(weights, self.normalization, self.eps).unbind()


class ScaleFilter(ScaledFilter, PyTorchNode):
    """It reads no map's values, so the rules for fused nodes do not apply to it."""


def _origin(conv: Any, producers: dict[Value, Node]) -> Node | None:
    """The Shares node that gives all the scales of a 1×1 conv."""
    if not isinstance(conv, Conv) or not conv.geometry.is_pointwise(conv.filter.weight):
        return None
    scales: list[Any] = [source.scale for source in conv.sources if source.scale is not None]
    node = producers.get(scales[0]) if scales else None
    is_only = node and isinstance(node.op, Shares) and set(scales) <= set(node.outputs)
    return node if is_only else None


def fold_shares(segment: Segment) -> Segment:
    producers = segment.producers()
    nodes = []
    for node in segment.nodes:
        conv = node.op
        origin = _origin(conv, producers)
        if origin is None:
            nodes.append(node)
            continue
        places = {value: place for place, value in enumerate(origin.outputs)}
        scaling = ScaleFilter(
            filter=conv.filter.weight,
            weights=origin.op.weights,
            maps=[source.tensor for source in conv.sources],
            places=[places.get(source.scale) for source in conv.sources],
            normalization=origin.op.normalization,
            eps=origin.op.eps,
        )
        scaled: Any = Value(shape=conv.filter.weight.shape, is_weight=True)
        sources = [source._replace(scale=None) for source in conv.sources]
        nodes.append(Node(scaling, (scaled,), origin.block))
        nodes.append(replace(node, op=replace(conv, sources=sources, filter=Filter(scaled))))
    readers = segment.with_nodes(nodes).readers()
    return segment.with_nodes(
        [n for n in nodes if not isinstance(n.op, Shares) or any(readers[x] for x in n.outputs)]
    )
