"""Binary cross-entropy of logits with focal weighting. One kernel gives the loss and its slope."""

from torch import Tensor

from agrikern.ops.dispatch import FLOATING, Op
from agrikern.ops.focal import reference
from agrikern.ops.focal.reference import Focus
from agrikern.ops.losses import WithSlopes, check_reduction, reduce
from agrikern.runtime.backend import autocast_dtype, needs_graph, needs_reference
from agrikern.runtime.maps import check_floating, check_tensor, widened

OP = Op("focal")


def focal_loss(
    logits: Tensor,
    targets: Tensor,
    gamma: float = 1.5,
    alpha: float | None = 0.25,
    pos_weight: float = 1.0,
    reduction: str = "none",
) -> Tensor:
    """BCE(z, t) · (tα + (1 − t)(1 − α)) · (1 − p_t)^γ, for soft targets t in [0, 1].

    With γ = 0 and α = None, it is `binary_cross_entropy_with_logits`.
    """
    check_reduction(reduction)
    if not gamma >= 0:
        raise ValueError(f"gamma must be at least 0, got {gamma}")
    balance = (1, 1) if alpha is None else (alpha, 1 - alpha)
    focus = Focus(*map(float, (gamma, *balance, pos_weight)))
    traced = needs_reference(logits, targets)
    if not traced:
        check_floating("logits", logits)
        check_tensor("targets", targets, logits.shape, logits.device, FLOATING)
    z = widened(logits)
    t = targets.to(z.dtype)
    dtype = z.dtype if autocast_dtype(z) else logits.dtype
    unless = "the targets need a gradient" if needs_graph(targets) else None
    kernels = None if traced else OP.kernels(z, unless=unless)
    if kernels is None:
        return reduce(reference.focal_loss(z, t, focus), reduction, dtype)
    t = t.contiguous().view(-1)
    flat = z.contiguous().view(-1)
    losses = WithSlopes.apply(lambda x: kernels.forward(x, t, focus), flat)
    return reduce(losses.view(z.shape), reduction, dtype)
