"""What the ops' autograd Functions share."""

import functools
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NoReturn

import torch
from torch import Tensor

from agrikern.runtime import internals

Gradients = tuple[Tensor | None, ...]


def only_needed(ctx: Any, grads: Sequence[Tensor | None]) -> Gradients:
    """Drops the gradients of arguments that are absent or need none. Those not listed get none."""
    return tuple([g if need else None for g, need in zip_longest(grads, ctx.needs_input_grad)])


def with_strides_of(weight: Tensor, grad: Tensor) -> Tensor:
    """Dimensions of size 1 may have any stride, and DDP warns unless they are the weight's."""
    if grad.stride() != weight.stride() and grad.is_contiguous() and weight.is_contiguous():
        return grad.as_strided(weight.shape, weight.stride())
    return grad


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """For a `backward(ctx, saved_tensors, *grads)` whose kernels autograd cannot see.

    A second derivative through it raises. For that, the Function must save one of its outputs, or
    every input that its gradients depend on.
    """

    @functools.wraps(backward)
    def guarded(ctx: Any, *grads: Any) -> Gradients:
        saved = ctx.saved_tensors
        run = backward
        for grad in grads:
            if grad is not None and internals.is_batched(grad):
                run = functools.partial(_for_each_in_batch, backward)
        if not torch.is_grad_enabled():
            return run(ctx, saved, *grads)
        with torch.no_grad():
            results = run(ctx, saved, *grads)
        causes = [x for x in (*saved, *grads) if x is not None and x.requires_grad]
        return tuple(None if g is None else _refusing(g, causes) for g in results)

    return guarded


def _for_each_in_batch(
    backward: Callable[..., Gradients], ctx: Any, saved: Sequence[Tensor], *grads: Any
) -> Gradients:
    """For a vectorised Jacobian."""
    batches = {
        i: internals.without_batch(grad)
        for i, grad in enumerate(grads)
        if grad is not None and internals.is_batched(grad)
    }
    results = []
    for members in zip(*batches.values(), strict=True):
        chosen = dict(zip(batches, members, strict=True))
        results.append(backward(ctx, saved, *(chosen.get(i, g) for i, g in enumerate(grads))))
    return tuple(
        None if parts[0] is None else internals.as_batch(torch.stack(parts))
        for parts in zip(*results, strict=True)
    )


def _refusing(grad: Tensor, causes: Sequence[Tensor]) -> Tensor:
    if internals.is_batched(grad):
        return internals.as_batch(_refusing(internals.without_batch(grad), causes))
    return _Undifferentiable.apply([grad], *causes)


class _Undifferentiable(torch.autograd.Function):
    """Lies on every path from a gradient to its causes, so that `autograd.grad` cannot skip it."""

    @staticmethod
    def forward(ctx: Any, grad: list[Tensor], *causes: Tensor) -> Tensor:
        return grad[0].detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            "agrikern's kernels cannot differentiate twice. For a second derivative, run the "
            'forward pass under agrikern.use_backend("reference").'
        )
