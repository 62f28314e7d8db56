"""Hands a conv's operands to its kernels. Dense and depthwise convs share this."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from agrikern.ops.conv.arguments import FIRST_MAP, RESIDUAL, ConvArguments
from agrikern.ops.norm import Epilogue
from agrikern.ops.operation import Converter, Run, converting


def with_converted_operands(
    run: Run, weight: Converter, residual: Converter, maps: Sequence[Converter]
) -> Run:
    converters = [weight, *[None] * (FIRST_MAP - 1)]
    converters[RESIDUAL] = residual
    # The recipe of a converted map would give the map as it came.
    recipes = [convert and _drop for convert in maps]
    return converting(run, [*converters, *maps, *recipes])


def _drop(recipe: Any) -> Any:
    return None


def plan_in_one_pass(forward: Callable[..., Tensor], call: ConvArguments) -> Run:
    """`forward` takes the maps, the weight, the epilogue and the residual."""
    count = len(call.sources)
    eps = call.norm.eps if call.norm else 0.0
    activation = call.activation

    def run(
        weight: Tensor,
        bias: Any,
        residual: Any,
        gate: Any,
        gamma: Any,
        beta: Any,
        mean: Any,
        var: Any,
        batches: None,
        *maps: Any,
    ) -> Tensor:
        if mean is None:
            beta = bias
        elif bias is not None:
            mean = mean.float() - bias
        epilogue = Epilogue(mean, var, gamma, beta, eps, activation, gate)
        return forward(maps[:count], weight, epilogue, residual)

    return run
