"""The two detection losses, one target and one match at a time."""

import math
from itertools import product

import torch
import torch.nn.functional as F

from agrikern.ops.box_loss.reference import box_loss


def _corners(x, y, w, h):
    return torch.stack((x - w / 2, y - h / 2, x + w / 2, y + h / 2))


def matches(levels, targets, anchors):
    """(level, image, anchor, row, column, target) of each."""
    found = []
    for level, (logits, sizes) in enumerate(zip(levels, anchors, strict=True)):
        height, width = logits.shape[2:4]
        steps = (0, 0), (-1, 0), (0, -1), (1, 0), (0, 1)
        for (dx, dy), a, t in product(steps, range(len(sizes)), range(len(targets))):
            image, _, x, y, w, h = (
                targets[t] * torch.tensor([1, 1, width, height, width, height])
            ).tolist()
            ratios = w / sizes[a, 0], h / sizes[a, 1]
            edge = {(-1, 0): x, (0, -1): y, (1, 0): width - x, (0, 1): height - y}.get(
                (dx, dy), 1.25
            )
            if all(0.25 < r < 4 for r in ratios) and edge % 1 < 0.5 and edge > 1:
                found.append(
                    (
                        level,
                        int(image),
                        a,
                        min(int(y + dy / 2), height - 1),
                        min(int(x + dx / 2), width - 1),
                        t,
                    )
                )
    return found


def _boxes(levels, targets, anchors, level, image, a, row, column, t):
    logits, (height, width) = levels[level][image, a, row, column], levels[level].shape[2:4]
    s = 2 * logits[:4].sigmoid()
    pred = _corners(s[0] - 0.5 + column, s[1] - 0.5 + row, *(s[2:] ** 2 * anchors[level, a]))
    return pred, _corners(*targets[t, 2:] * torch.tensor([width, height] * 2)), logits


def simota(levels, targets, anchors):
    candidates, kept = matches(levels, targets, anchors), {}
    for image in range(len(levels[0])):
        own = [t for t in range(len(targets)) if targets[t, 0] == image]
        mine = [i for i, c in enumerate(candidates) if c[1] == image]
        costs, claims = {}, {}
        for t in own:
            ious = []
            for i in mine:
                pred, truth, logits = _boxes(levels, targets, anchors, *candidates[i][:5], t)
                shared = (
                    (torch.minimum(pred[2:], truth[2:]) - torch.maximum(pred[:2], truth[:2]))
                    .clamp(min=0)
                    .prod()
                )
                ious.append(
                    (shared / (sum((b[2:] - b[:2]).prod() for b in (pred, truth)) - shared)).item()
                )
                y = (logits[5:].sigmoid() * logits[4].sigmoid()).sqrt()
                one_hot = F.one_hot(targets[t, 1].long(), len(y)).to(y)
                costs[t, i] = F.binary_cross_entropy(
                    y, one_hot, reduction="sum"
                ).item() - 3 * math.log(ious[-1] + 1e-8)
            for i in sorted(mine, key=lambda i: costs[t, i])[
                : max(1, int(sum(sorted(ious)[-10:])))
            ]:
                claims.setdefault(i, []).append(t)
        for i, claimants in claims.items():
            kept[i] = claimants[0] if len(claimants) == 1 else min(own, key=lambda t: costs[t, i])
    return [(*candidates[i][:5], kept[i]) for i in sorted(kept)]


def terms(levels, targets, anchors, found, kind="ciou", smoothing=0.0):
    box = obj = cls = levels[0].new_zeros(())
    for level, balance in enumerate((4, 1, 0.4)):
        wanted, mine = torch.zeros_like(levels[level][..., 4]), [m for m in found if m[0] == level]
        for match in mine:
            pred, truth, logits = _boxes(levels, targets, anchors, *match)
            miss = box_loss(pred[None], truth[None], kind)[0]
            wanted[match[1:5]] = max(1 - miss.item(), 0)
            box = box + miss / len(mine)
            if len(logits) > 6:
                one_hot = F.one_hot(targets[match[5], 1].long(), len(logits) - 5).to(logits)
                cls = cls + F.binary_cross_entropy_with_logits(
                    logits[5:], one_hot * (1 - smoothing) + smoothing / 2
                ) / len(mine)
        obj = obj + balance * F.binary_cross_entropy_with_logits(levels[level][..., 4], wanted)
    return torch.stack((0.05 * box, obj, 0.5 * cls))
