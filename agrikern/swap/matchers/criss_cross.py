"""Criss-cross attention, once or recurrent."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import permutations
from typing import Any

from torch import nn

from agrikern.layers.fusion import Binder
from agrikern.layers.fusion.attention import CrissCross
from agrikern.swap.matchers.parts import is_pointwise, loose_parameters, modules_of, one_map, part
from agrikern.swap.probe import prove

OPERATIONS = """
    _softmax add arange bmm convolution diag_embed eq eye fill full masked_fill mul neg ones
    scalar_tensor sub sum where zeros
"""


def match(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    convs = modules_of(block, nn.Conv2d)
    loose = loose_parameters(block, convs)
    if (
        len(convs) != 3
        or [p.numel() for p in loose.values()] != [1]
        or not all(map(is_pointwise, convs.values()))
    ):
        return None
    (gamma,), channels = loose, next(iter(convs.values())).in_channels

    def binder(names: tuple[str, ...], recurrence: int) -> Binder:
        return lambda b: CrissCross.of(
            [part(b, name) for name in names], part(b, gamma), recurrence
        )

    def variants(seen: Counter[str]) -> Iterator[Binder]:
        for names in permutations(convs):
            query, key, value = (convs[name].out_channels for name in names)
            if query == key and value == channels and seen["_softmax"]:
                yield binder(names, seen["_softmax"])

    return prove(block, method, one_map(channels, OPERATIONS), variants)
