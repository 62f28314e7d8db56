"""Switchable atrous convolution, with or without a norm and an activation."""

from collections.abc import Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

from torch import nn

from agrikern.ops.atrous import SwitchableAtrous
from agrikern.ops.atrous.arguments import Atrous, Pointwise
from agrikern.ops.atrous.filters import StandardizedFilters
from agrikern.program.nodes import PyTorchNode
from agrikern.recognize.matchers.parts import is_pointwise, loose_parameters, modules_of, one_map
from agrikern.recognize.proposal import Proposal, Proven, Seen
from agrikern.recognize.scope import Scope

OPERATIONS = """
    _adaptive_avg_pool2d add as_strided avg_pool2d convolution div empty gelu leaky_relu mean mul
    native_batch_norm reflection_pad2d relu rsqrt rsub silu sqrt std sub var var_mean zeros
"""


class Filters(StandardizedFilters, PyTorchNode):
    """It reads no map, so the rules for fused nodes do not apply to it."""


class Variant(NamedTuple):
    difference: str
    gamma: str
    beta: str
    convs: tuple[str, ...]  # the pre-context, the switch and the post-context
    tail: list[str]

    def emit(self, scope: Scope, x: Any) -> Any:
        filters = Filters(
            weight=scope.weight("weight"),
            difference=scope.weight(self.difference),
            gamma=scope.weight(self.gamma),
            beta=scope.weight(self.beta),
        )
        near, far = scope.add_several(filters, count=2)
        convs = [
            Pointwise(scope.weight(f"{name}.weight"), scope.weight(f"{name}.bias"))
            for name in self.convs
        ]
        y = scope.add(SwitchableAtrous(x, Atrous(near, far, *convs), scope.geometry()))
        for name in self.tail:
            y = scope.call(name, y)
        return y


def match(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    weight = block._parameters.get("weight")
    if arity or weight is None or weight.ndim != 4 or "groups" not in vars(block):
        return
    outputs = len(weight)
    inputs = weight.shape[1] * vars(block)["groups"]
    convs = modules_of(block, nn.Conv2d)
    norms = modules_of(block, nn.BatchNorm2d)
    loose = loose_parameters(block, convs, norms)
    differences = [
        name for name, p in loose.items() if name != "weight" and p.shape == weight.shape
    ]
    buffers = [
        name for name, b in block.named_buffers(recurse=False) if b.shape == (outputs, 1, 1, 1)
    ]
    is_shaped = len(convs) == 3 and len(differences) == 1 and len(buffers) == 2
    if not is_shaped or not all(is_pointwise(c) and c.bias is not None for c in convs.values()):
        return
    tail = [*norms, *modules_of(block, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.GELU)]

    def variants(_: Seen) -> Iterator[Proven]:
        for names, (gamma, beta) in product(permutations(convs), permutations(buffers)):
            widths = [convs[name].weight.shape[:2] for name in names]
            if widths == [(inputs, inputs), (1, inputs), (outputs, outputs)]:
                yield Proven("sac", Variant(differences[0], gamma, beta, names, tail).emit)

    yield Proposal(OPERATIONS, one_map(inputs), variants)
