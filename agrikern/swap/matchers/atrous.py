"""Switchable atrous convolution, with or without a norm and an activation."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import permutations, product
from typing import Any

from torch import nn

from agrikern.layers.fusion import Binder, chain
from agrikern.layers.fusion.attention import SwitchableAtrous
from agrikern.layers.fusion.leaves import ACTIVATIONS
from agrikern.swap.matchers.parts import is_pointwise, loose_parameters, modules_of, one_map, part
from agrikern.swap.probe import prove

OPERATIONS = """
    _adaptive_avg_pool2d add as_strided avg_pool2d convolution div empty leaky_relu mean mul
    native_batch_norm reflection_pad2d relu rsqrt rsub silu sqrt std sub var var_mean zeros
"""


def match(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    if not isinstance(block, nn.Conv2d):
        return None
    convs, norms = modules_of(block, nn.Conv2d), modules_of(block, nn.BatchNorm2d)
    loose = loose_parameters(block, convs, norms)
    differences = [
        name for name, p in loose.items() if name != "weight" and p.shape == block.weight.shape
    ]
    buffers = [
        name
        for name, b in block.named_buffers(recurse=False)
        if b.shape == (block.out_channels, 1, 1, 1)
    ]
    shaped = len(convs) == 3 and len(differences) == 1 and len(buffers) == 2
    if not shaped or not all(
        is_pointwise(conv) and conv.bias is not None for conv in convs.values()
    ):
        return None
    tail = [*norms, *modules_of(block, *ACTIVATIONS)]
    inputs, outputs = block.in_channels, block.out_channels

    def binder(weights: list[str], names: tuple[str, ...]) -> Binder:
        def bind(b: Any) -> SwitchableAtrous:
            tensors, contexts, finish = (
                [part(b, name) for name in group] for group in (weights, names, tail)
            )
            return SwitchableAtrous.of(b, tensors, contexts, chain(*finish))

        return bind

    def variants(_: Counter[str]) -> Iterator[Binder]:
        for names, statistics in product(permutations(convs), permutations(buffers)):
            widths = [convs[name].weight.shape[:2] for name in names]
            if widths == [(inputs, inputs), (1, inputs), (outputs, outputs)]:
                yield binder(["weight", *differences, *statistics], names)

    return prove(block, method, one_map(inputs, OPERATIONS), variants)
