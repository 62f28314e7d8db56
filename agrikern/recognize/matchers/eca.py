"""ECA, whose only layer is a 1-D conv of one channel."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from agrikern.ops.eca import Eca
from agrikern.recognize.matchers.parts import loose_parameters, modules_of
from agrikern.recognize.proposal import Proposal, Proven
from agrikern.recognize.scope import Scope

OPERATIONS = "_adaptive_avg_pool2d as_strided avg_pool2d convolution mean mul sigmoid"


class Variant(NamedTuple):
    conv: str

    def emit(self, scope: Scope, x: Any) -> Any:
        weight = scope.weight(f"{self.conv}.weight")
        return scope.add(Eca(x, weight, scope.weight(f"{self.conv}.bias")))


def match(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    convs = modules_of(block, nn.Conv1d)
    if arity or len(convs) != 1 or loose_parameters(block, convs):
        return
    ((name, conv),) = convs.items()
    outputs, inputs, size = conv.weight.shape
    if outputs == inputs == 1 and size % 2:
        # The channels vary with the batch, so that a branch on them shows too.
        yield Proposal(
            OPERATIONS,
            shapes=lambda batch, *sides: (batch, size + 7 + batch, *sides),
            variants=lambda _: [Proven("eca", Variant(name).emit)],
        )
