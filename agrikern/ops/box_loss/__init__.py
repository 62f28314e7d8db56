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


def _measurable(boxes: Tensor, given_as: torch.dtype) -> Tensor:
    """Gives an fp16 box of no size the least normal height.

    The slope of a box's aspect grows as 1 / size, which would pass fp16's range.
    """
    if given_as is not torch.float16:
        return boxes
    least = torch.finfo(torch.float16).smallest_normal
    sizes = (boxes[:, 2:] - boxes[:, :2]).detach()
    is_point = (sizes.abs() < least).all(1, keepdim=True)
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
    boxes = _measurable(widened(pred.to(dtype)), pred.dtype)
    others = _measurable(widened(target.to(dtype)), target.dtype)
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
