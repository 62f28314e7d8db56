"""CIoU and SIoU. One kernel gives each box's loss and its analytic gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.box_loss import reference
from agrikern.ops.dispatch import FLOATING, Op
from agrikern.ops.losses import WithSlopes, check_reduction, reduce
from agrikern.runtime.backend import needs_graph, needs_reference
from agrikern.runtime.maps import check_floating, check_tensor, widened

OP = Op("box_loss")


def ciou_loss(pred: Tensor, target: Tensor, reduction: str = "none") -> Tensor:
    """1 − CIoU, [n], of corner boxes [n, 4]. As in the hosts, no gradient passes through α."""
    return box_loss(pred, target, "ciou", reduction)


def siou_loss(pred: Tensor, target: Tensor, reduction: str = "none") -> Tensor:
    """1 − SIoU, [n], of corner boxes [n, 4]. It is finite for equal centres and for empty boxes."""
    return box_loss(pred, target, "siou", reduction)


def _without_points(boxes: Tensor, others: Tensor) -> Tensor:
    """Gives a box of no size fp16's least normal height, unless its partner has no size either.

    The slope of CIoU's aspect term grows as 1 / size, which would pass fp16's range.
    """
    least = torch.finfo(torch.float16).smallest_normal
    sizes, other_sizes = ((x[:, 2:] - x[:, :2]).detach() for x in (boxes, others))
    is_point = (sizes.abs() < least).all(1, keepdim=True) & (other_sizes != 0).any(1, keepdim=True)
    return boxes + F.pad((least - sizes[:, 1:]) * is_point, (3, 0))


def box_loss(pred: Tensor, target: Tensor, kind: str, reduction: str = "none") -> Tensor:
    check_reduction(reduction)
    kernels = None
    if not needs_reference(pred, target):
        check_floating("pred", pred)
        if pred.ndim != 2 or pred.shape[1] != 4:
            raise ValueError(f"pred must have shape (n, 4), got {tuple(pred.shape)}")
        check_tensor("target", target, pred.shape, pred.device, FLOATING)
    dtype = torch.promote_types(pred.dtype, target.dtype)
    boxes = widened(pred.to(dtype))
    others = widened(target.to(dtype))
    if kind == "ciou" and pred.dtype is torch.float16:
        boxes = _without_points(boxes, others)
    if kind == "ciou" and target.dtype is torch.float16 and needs_graph(target):
        others = _without_points(others, boxes)
    if not needs_reference(pred, target):
        kernels = OP.kernels(boxes)
    if kernels is None:
        return reduce(reference.box_loss(boxes, others, kind), reduction, dtype)

    def against(moving: Tensor, fixed: Tensor) -> Tensor:
        options = fixed.detach().contiguous(), reference.KINDS.index(kind)
        return WithSlopes.apply(lambda x: kernels.forward(x, *options), moving.contiguous())

    losses = against(boxes, others)
    if needs_graph(target):  # both losses are symmetric
        mirrored = against(others, boxes)
        losses = losses + (mirrored - mirrored.detach())
    return reduce(losses, reduction, dtype)
