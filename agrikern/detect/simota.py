"""YOLOv7's assignment by cost (OTA): each target takes its cheapest candidates."""

import torch
from torch import Tensor

from agrikern.detect.matching import Matches
from agrikern.models.nms import box_iou

TOP = 10  # a target takes as many candidates as its ten best IoUs add up to


def assign(
    candidates: Matches, boxes: Tensor, logits: Tensor, targets: Tensor, truths: Tensor
) -> Matches:
    """`boxes` and `truths` are the candidates' and the targets' corners, in the same units.

    A GPU is waited for a few times a batch, and never for an image or a target.
    """
    images = targets[:, 0].long()
    classes = targets[:, 1].long()
    of_candidate = images[candidates.target]
    target_order = images.argsort(stable=True)
    order = of_candidate.argsort(stable=True)
    target_counts = torch.bincount(images).tolist()
    counts = torch.bincount(of_candidate, minlength=len(target_counts)).tolist()

    # Σ_classes BCE(y, one-hot) for each class that a target might have: [classes, candidates].
    info = torch.finfo(logits.dtype)
    scores = logits[order, 4:].sigmoid()
    y = (scores[:, 1:] * scores[:, :1]).sqrt_().clamp_(info.tiny, 1 - info.eps)
    absent = torch.log1p(-y)
    class_costs = (absent - absent.sum(1, keepdim=True) - y.log()).T.contiguous()

    owners = torch.full_like(order, -1)
    per_target = (
        t.split(target_counts) for t in (target_order, truths[target_order], classes[target_order])
    )
    per_candidate = boxes[order].split(counts), class_costs.split(counts, 1), owners.split(counts)
    for own, truth, labels, box, costs, owner in zip(*per_target, *per_candidate, strict=True):
        if len(box):
            iou = box_iou(truth, box).nan_to_num_(0)
            cost = costs.index_select(0, labels).sub_((iou + 1e-8).log_(), alpha=3)
            chosen, taken = _choose(iou, cost)
            torch.where(taken, own[chosen], owner, out=owner)
    owners = torch.empty_like(owners).index_copy_(0, order, owners)
    return candidates._replace(target=owners).only(owners >= 0)


def _choose(iou: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
    """Of one image's [targets, candidates]: each candidate's target, and whether it has one."""
    top = min(TOP, iou.shape[1])
    quota = iou.topk(top, sorted=False).values.sum(1, keepdim=True).floor_().clamp_(min=1)
    claims = torch.zeros_like(cost)
    if cost.is_cpu:
        # Two targets' candidates in one cell tie, and which of them top-k takes depends on k. So
        # where it is free to ask, each target's own k is used, as in YOLOv7.
        rows = torch.arange(len(cost))[:, None]
        for k in set(quota.flatten().tolist()):
            same = rows[quota == k]
            claims[same[:, None], cost[same].topk(int(k), largest=False).indices] = 1
    else:
        claimed = torch.arange(top, device=iou.device) < quota
        claims.scatter_(1, cost.topk(top, largest=False).indices, claimed.to(cost.dtype))
    count = claims.sum(0)
    claimant = (claims * torch.arange(len(cost), device=iou.device)[:, None]).sum(0).long()
    # A contested candidate goes to the cheapest of all the targets, claimant or not.
    return torch.where(count > 1, cost.min(0).indices, claimant), count > 0
