"""What the ops' autograd Functions share."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from torch import Tensor


def only_needed(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Drops the gradients of arguments that are absent or need none. Those not listed get none."""
    return tuple(g if need else None for g, need in zip_longest(grads, ctx.needs_input_grad))
