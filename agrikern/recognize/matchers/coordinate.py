"""Coordinate attention: three 1×1 convs, of which one narrows and two widen again."""

from collections.abc import Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

from torch import nn

from agrikern.ops.activation import Activation
from agrikern.ops.coordinate import CoordinateAttention
from agrikern.ops.coordinate.arguments import CoordinateGate
from agrikern.recognize.matchers.parts import is_pointwise, loose_parameters, modules_of, one_map
from agrikern.recognize.proposal import Proposal, Proven, Seen
from agrikern.recognize.scope import Scope

OPERATIONS = """
    _adaptive_avg_pool2d add convolution div empty gelu hardswish hardtanh leaky_relu mean mish mul
    native_batch_norm relu sigmoid silu
"""
NAMED = ("hardswish", "relu", "leaky_relu", "silu", "gelu", "mish")  # by ATen and by the kernels


class Variant(NamedTuple):
    convs: dict[str, str]  # the path of each, by its field in CoordinateGate
    norm: str | None
    activation: Activation

    def emit(self, scope: Scope, x: Any) -> Any:
        tensors = {}
        for field, path in self.convs.items():
            tensors[field] = scope.weight(f"{path}.weight")
            tensors[f"{field}_bias"] = scope.weight(f"{path}.bias")
        norm = scope.norm(self.norm) if self.norm else None
        gate = CoordinateGate(**tensors, norm=norm, activation=self.activation)
        return scope.add(CoordinateAttention(x, gate))


def _activations(block: nn.Module, seen: Seen) -> list[Activation]:
    """A norm keeps the trials' values small, so the operations must rule out any further kink."""
    counts = seen.operations
    kinds = [kind for kind in NAMED for _ in range(counts[kind])]
    kinds += ["hardswish"] * counts["relu6"]  # x · relu6(x + 3) / 6
    if len(kinds) > 1 or counts["hardtanh"] > counts["relu6"]:
        return []
    if kinds == ["leaky_relu"]:
        slopes = [m.negative_slope for m in modules_of(block, nn.LeakyReLU).values()]
        return [Activation("leaky_relu", slope) for slope in slopes or (0.01, 0.1)]
    return [Activation(kind) for kind in kinds or ["silu"]]  # x · σ(x)


def match(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    convs = modules_of(block, nn.Conv2d)
    norms = modules_of(block, nn.BatchNorm2d)
    if arity or len(convs) != 3 or len(norms) > 1 or loose_parameters(block, convs, norms):
        return
    sizes = {name: conv.weight.shape[:2] for name, conv in convs.items()}
    roles = [
        {"squeeze": squeeze, "rows": rows, "columns": columns}
        for squeeze, rows, columns in permutations(convs)
        if sizes[squeeze][::-1] == sizes[rows] == sizes[columns]
    ]

    def variants(seen: Seen) -> Iterator[Proven]:
        for paths, activation in product(roles, _activations(block, seen)):
            yield Proven("coordinate", Variant(paths, next(iter(norms), None), activation).emit)

    if roles and all(map(is_pointwise, convs.values())):
        yield Proposal(OPERATIONS, one_map(sizes[roles[0]["squeeze"]][1]), variants)
