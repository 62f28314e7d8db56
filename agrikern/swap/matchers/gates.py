"""CBAM and SE, in any layout."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

from torch import nn

from agrikern.layers.fusion import Binder, Step
from agrikern.layers.fusion.attention import Gates
from agrikern.ops import ChannelGate, Norm, SpatialGate
from agrikern.swap.matchers.parts import is_pointwise, loose_parameters, modules_of, one_map, part
from agrikern.swap.probe import prove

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
    channel_options: tuple[float, bool, bool, bool]  # ChannelGate's, from `slope` on
    spatial_options: tuple[bool, bool]  # SpatialGate's, from `max_first` on

    def bind(self, block: Any) -> Step:
        first, *second = (part(block, name) for name in self.mlp)
        last: Any = (second[0].weight, second[0].bias) if second else (None, None)
        channel = ChannelGate(first.weight, first.bias, last[0], last[1], *self.channel_options)
        if self.conv is None:
            return Gates(channel, None)
        conv, norm = part(block, self.conv), Norm.of(part(block, self.norm)) if self.norm else None
        return Gates(channel, SpatialGate(conv.weight, conv.bias, norm, *self.spatial_options))


def match(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    layers, norms = modules_of(block, nn.Conv2d, nn.Linear), modules_of(block, nn.BatchNorm2d)
    convs = [
        name for name, m in layers.items() if m.weight.shape[:2] == (1, 2) and m.weight.ndim == 4
    ]
    mlp = [name for name in layers if name not in convs]
    if (
        len(mlp) not in (1, 2)
        or not len(norms) <= len(convs) <= 1
        or loose_parameters(block, layers, norms)
    ):
        return None
    first, last = layers[mlp[0]].weight, layers[mlp[-1]].weight
    if not all(is_pointwise(layers[name]) for name in mlp) or first.shape[:2] != last.shape[1::-1]:
        return None
    slopes = [m.negative_slope for m in modules_of(block, nn.LeakyReLU).values()]

    def variants(seen: Counter[str]) -> Iterator[Binder]:
        hard = "sigmoid" not in seen
        # Any hardtanh but a hard sigmoid's is a ReLU6 in the MLP, which small inputs would hide.
        if "hardtanh" in seen and not (hard and seen["hardtanh"] == seen["relu"] == 1):
            return
        with_max = sum(seen[name] for name in MAXIMA) > len(convs)
        ties = (False, True) if "amax" in seen else (False,)
        orders = (False, True) if convs else (False,)
        for slope, shared, max_first, pixel_shared in product(
            (slopes or [0.01, 0.1]) if "leaky_relu" in seen else [0.0], ties, orders, ties
        ):
            names = next(iter(convs), None), next(iter(norms), None)
            yield Variant(
                mlp, *names, (slope, with_max, hard, shared), (max_first, pixel_shared)
            ).bind

    return prove(block, method, one_map(first.shape[1], OPERATIONS), variants)
