"""NAM's channel half, with or without a spatial half."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from agrikern.ops.nam_gate import Nam
from agrikern.recognize.matchers.parts import loose_parameters, modules_of, one_map
from agrikern.recognize.proposal import Proposal, Proven, Seen
from agrikern.recognize.scope import Scope
from agrikern.runtime.maps import widened

OPERATIONS = "abs add div empty mul native_batch_norm sigmoid sum"


class Variant(NamedTuple):
    norms: list[str]
    widens: bool  # under autocast, as the published block does

    def emit(self, scope: Scope, x: Any) -> Any:
        if self.widens and scope.compilation.autocast:
            x = scope.torch(widened, x)
        for name in self.norms:
            x = scope.add(Nam(x, scope.norm(name)))
        return x


def match(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    norms = modules_of(block, nn.BatchNorm2d)
    widths = [norm.num_features for norm in norms.values()]
    if arity or not widths or widths[1:] not in ([], [1]) or loose_parameters(block, norms):
        return

    def variants(seen: Seen) -> Iterator[Proven]:
        yield Proven("nam", Variant(list(norms), widens=not seen.calls_references).emit)

    if widths[0] > 1 and all(norm.affine for norm in norms.values()):
        yield Proposal(OPERATIONS, one_map(widths[0]), variants)
