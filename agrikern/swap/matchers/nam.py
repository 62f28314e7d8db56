"""NAM's channel half."""

from collections.abc import Callable
from typing import Any

from torch import nn

from agrikern.layers.fusion import Binder
from agrikern.layers.fusion.attention import Nam
from agrikern.ops import Norm
from agrikern.swap.matchers.parts import loose_parameters, modules_of, one_map, part
from agrikern.swap.probe import prove

OPERATIONS = "abs add div empty mul native_batch_norm sigmoid sum"


def match(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    norms = modules_of(block, nn.BatchNorm2d)
    if len(norms) != 1 or loose_parameters(block, norms):
        return None
    ((name, norm),) = norms.items()
    if not norm.affine or norm.num_features == 1:
        return None
    binders = [lambda b: Nam(Norm.of(part(b, name)), widens=True)]
    return prove(block, method, one_map(norm.num_features, OPERATIONS), lambda _: binders)
