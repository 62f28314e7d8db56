"""CBAM and SE, in any layout."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from torch import nn

from agrikern.ops.gates import Gates
from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.recognize.matchers.parts import is_pointwise, loose_parameters, modules_of, one_map
from agrikern.recognize.proposal import Proposal, Proven, Seen
from agrikern.recognize.scope import Scope

OPERATIONS = """
    _adaptive_avg_pool2d adaptive_max_pool2d add addmm amax as_strided avg_pool2d convolution div
    empty hardtanh leaky_relu max max_pool2d_with_indices mean mm mul native_batch_norm relu
    sigmoid sum
"""
MAXIMA = ("adaptive_max_pool2d", "amax", "max", "max_pool2d_with_indices")


class Variant(NamedTuple):
    mlp: list[str]
    conv: str | None
    norm: str | None
    channel_settings: dict[str, Any]
    spatial_settings: dict[str, Any]

    def emit(self, scope: Scope, x: Any) -> Any:
        weights = [
            scope.weight(f"{layer}.{name}") for layer in self.mlp for name in ("weight", "bias")
        ]
        names = ("first", "first_bias", "second", "second_bias")
        channel = ChannelGate(**dict(zip(names, weights, strict=False)), **self.channel_settings)
        spatial = None
        if self.conv:
            spatial = SpatialGate(
                weight=scope.weight(f"{self.conv}.weight"),
                bias=scope.weight(f"{self.conv}.bias"),
                norm=scope.norm(self.norm) if self.norm else None,
                **self.spatial_settings,
            )
        return scope.add(Gates(x, channel, spatial))


def match(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    layers = modules_of(block, nn.Conv2d, nn.Linear)
    if arity or not 1 <= len(layers) <= 3:
        return
    norms = modules_of(block, nn.BatchNorm2d)
    convs = [
        name for name, m in layers.items() if m.weight.shape[:2] == (1, 2) and m.weight.ndim == 4
    ]
    mlp = [name for name in layers if name not in convs]
    if (
        len(mlp) not in (1, 2)
        or not len(norms) <= len(convs) <= 1
        or loose_parameters(block, layers, norms)
    ):
        return
    first = layers[mlp[0]].weight
    last = layers[mlp[-1]].weight
    if not all(is_pointwise(layers[name]) for name in mlp) or first.shape[:2] != last.shape[1::-1]:
        return
    slopes = [m.negative_slope for m in modules_of(block, nn.LeakyReLU).values()]

    def variants(seen: Seen) -> Iterator[Proven]:
        counts = seen.operations
        is_hard = "sigmoid" not in counts
        # Any hardtanh but a hard sigmoid's is a ReLU6 in the MLP, which small inputs would hide.
        if "hardtanh" in counts and not (is_hard and counts["hardtanh"] == counts["relu"] == 1):
            return
        with_max = sum(counts[name] for name in MAXIMA) > len(convs)
        ties = (False, True) if "amax" in counts else (False,)
        orders = (False, True) if convs else (False,)
        leaks = (slopes or [0.01, 0.1]) if "leaky_relu" in counts else [0.0]
        for slope, image_ties, max_first, pixel_ties in product(leaks, ties, orders, ties):
            variant = Variant(
                mlp=mlp,
                conv=next(iter(convs), None),
                norm=next(iter(norms), None),
                channel_settings={
                    "slope": slope,
                    "with_max": with_max,
                    "hard_sigmoid": is_hard,
                    "share_ties": image_ties,
                },
                spatial_settings={"max_first": max_first, "share_ties": pixel_ties},
            )
            yield Proven("cbam" if convs else "se", variant.emit)

    yield Proposal(OPERATIONS, one_map(first.shape[1]), variants)
