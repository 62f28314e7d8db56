"""SimAM, which has no parameters: a small positive setting, its λ, is what proposes it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from agrikern.ops.simam_gate import SimAM
from agrikern.recognize.matchers.parts import constants
from agrikern.recognize.proposal import Proposal, Proven, Seen
from agrikern.recognize.scope import Scope
from agrikern.runtime.maps import widened

OPERATIONS = "add div mean mul pow sigmoid sub sum var"


def widened_on_a_gpu(x: Tensor) -> Tensor:
    return widened(x) if x.is_cuda else x


class Variant(NamedTuple):
    regularizer: float
    widens: bool  # as the published block does under CUDA's autocast, which sums in fp32

    def emit(self, scope: Scope, x: Any) -> Any:
        if self.widens and scope.compilation.autocast:
            x = scope.torch(widened_on_a_gpu, x)
        return scope.add(SimAM(x, self.regularizer))


def match(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    # A fork whose first argument is λ gets its width there, from a YAML row.
    widths = [x for name, x in vars(block).items() if type(x) is int and "lambda" in name]
    candidates = [x for x in constants(block, *widths) if x > 0]
    has_others = any(type(child) is not nn.Sigmoid for child in block.children())
    if arity or not candidates or has_others or block._parameters or block._buffers:
        return

    def variants(seen: Seen) -> Iterator[Proven]:
        for regularizer in candidates:
            yield Proven("simam", Variant(regularizer, widens=not seen.calls_references).emit)

    # The channels vary with the batch, so that a branch on them shows too.
    yield Proposal(OPERATIONS, lambda batch, *size: (batch, 6 + batch, *size), variants)
