from typing import Any

from torch import Tensor

from agrikern.ops.conv.arguments import Source
from agrikern.runtime import native
from agrikern.runtime.native import view, whole


def _views(sources: list[Source]) -> list[Any]:
    return [(view(x, x.dtype), upsample) for x, upsample, _ in sources]


def forward(sources: list[Source], weights: Tensor, codes: tuple[Any, ...], out: Tensor) -> None:
    raw = native.floats(weights)
    native.call("weighted_sum_forward", _views(sources), (whole(raw), *codes), view(out, out.dtype))


def backward(
    grad: Tensor,
    sources: list[Source],
    weights: Tensor,
    codes: tuple[Any, ...],
    grads: list[Tensor],
) -> Tensor:
    """Fills `grads`, and returns the gradient of the normalised weights."""
    raw, dots, dtype = native.floats(weights), native.new_floats(len(sources)), grads[0].dtype
    inputs = view(grad, dtype), _views(sources), (whole(raw), *codes)
    native.call("weighted_sum_backward", *inputs, [view(g, dtype) for g in grads], whole(dots))
    return dots
