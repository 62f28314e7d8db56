import math

import torch
from torch import Tensor

KINDS = ("ciou", "siou")  # kernels know a kind by its position
EPS = 1e-7


def box_loss(pred: Tensor, target: Tensor, kind: str) -> Tensor:
    """Every [n, 2] tensor here has an x and a y."""
    (low, high) = pred.split(2, 1)
    (other_low, other_high) = target.split(2, 1)
    size = high - low
    other = other_high - other_low
    overlap = (torch.minimum(high, other_high) - torch.maximum(low, other_low)).clamp(min=0)
    hull = torch.maximum(high, other_high) - torch.minimum(low, other_low)
    offset = ((other_low - low) + (other_high - high)) / 2
    shared = _area(overlap)
    iou = shared / (_area(size) + _area(other) - shared + EPS)
    apart = offset.square().sum(1)

    if kind == "ciou":
        angle, other_angle = ((s[:, 0] / (s[:, 1] + EPS)).atan() for s in (size, other))
        v = 4 / math.pi**2 * (other_angle - angle).square()
        alpha = (v / (1 - iou + v + EPS)).detach()
        return 1 - iou + apart / (hull.square().sum(1) + EPS) + alpha * v

    # sin 2α without the root and the arcsine, which have no finite gradient at equal centres.
    angle = 2 * _area(offset).abs() / (apart + EPS)
    distance = 1 - torch.exp((angle[:, None] - 2) * (offset / (hull + EPS)).square())
    shape = (1 - torch.exp(-(size - other).abs() / (torch.maximum(size, other) + EPS))) ** 4
    return 1 - iou + (distance + shape).sum(1) / 2


def _area(sides: Tensor) -> Tensor:
    return sides[:, 0] * sides[:, 1]
