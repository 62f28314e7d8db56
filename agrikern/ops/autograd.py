"""What the ops' autograd Functions share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def only_needed(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Drops the gradients of arguments that are absent or need none."""
    return tuple(g if need else None for g, need in zip(grads, ctx.needs_input_grad, strict=True))
