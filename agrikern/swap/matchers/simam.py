"""SimAM, which has no parameters: a small positive setting, its λ, is what proposes it."""

from collections.abc import Callable
from typing import Any

from torch import nn

from agrikern.layers.fusion import Binder
from agrikern.layers.fusion.attention import SimAttention
from agrikern.swap.matchers.parts import constants, one_map
from agrikern.swap.probe import prove

OPERATIONS = "add div mean mul pow sigmoid sub sum var"


def match(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    # A fork whose first argument is λ gets its width there, from a YAML row.
    widths = [x for name, x in vars(block).items() if type(x) is int and "lambda" in name]
    candidates = [x for x in constants(block, *widths) if x > 0]
    if (
        not candidates
        or block.state_dict()
        or any(type(m) is not nn.Sigmoid for m in block.children())
    ):
        return None

    def binder(regularizer: float) -> Binder:
        return lambda _: SimAttention(regularizer, widens=True)

    return prove(
        block, method, one_map(6, OPERATIONS, any_width=True), lambda _: map(binder, candidates)
    )
