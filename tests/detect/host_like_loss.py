"""A loss with a host's interface and attributes, in plain PyTorch, for tests to fork."""

import torch
import torch.nn.functional as F

from agrikern.ops.box_loss import reference

NEIGHBOURS = ((0, 0), (-1, 0), (0, -1), (1, 0), (0, 1))


def corners(center, size):
    return torch.cat((center - size / 2, center + size / 2), 1)


class ComputeLoss:
    best_iou_wins = False

    def __init__(self, anchors):
        self.anchors = anchors
        self.hyp = {"box": 0.05, "obj": 1.0, "cls": 0.5, "anchor_t": 4.0}
        self.gr = 1.0
        self.balance = [4.0, 1.0, 0.4]

    def matches(self, targets, anchors, grid):
        """The target, anchor and cell of each."""
        centers = targets[:, 2:4] * grid
        ratios = targets[:, 4:6] * grid / anchors[:, None]
        fits = torch.maximum(ratios, 1 / ratios).amax(2) < self.hyp["anchor_t"]
        found = []
        for dx, dy in NEIGHBOURS:
            wanted = fits
            if dx or dy:
                edge = (centers if dx + dy < 0 else grid - centers)[:, abs(dy)]
                wanted = fits & (edge % 1 < 0.5) & (edge > 1)
            anchor, target = wanted.nonzero().T
            cell = (centers[target] + centers.new_tensor([dx, dy]) / 2).long()
            found.append((target, anchor, cell.minimum(grid - 1)))
        return map(torch.cat, zip(*found, strict=True))

    def misses(self, boxes, truths):
        return reference.box_loss(boxes, truths, "ciou")

    def entropy(self, logits, wanted):
        return F.binary_cross_entropy_with_logits(logits, wanted)

    def items(self, terms):
        return terms.detach()

    def __call__(self, predictions, targets):
        box = obj = cls = targets.new_zeros(())
        for level, anchors, balance in zip(predictions, self.anchors, self.balance, strict=True):
            level = level.to(targets.dtype)
            grid = torch.tensor([level.shape[3], level.shape[2]], device=level.device)
            target, anchor, cell = self.matches(targets, anchors, grid)
            wanted = torch.zeros_like(level[..., 4])
            if len(target):
                matched = targets[target]
                index = (matched[:, 0].long(), anchor, cell[:, 1], cell[:, 0])
                logits = level[index]
                gates = 2 * logits[:, :4].sigmoid()
                misses = self.misses(
                    corners(gates[:, :2] - 0.5 + cell, gates[:, 2:] ** 2 * anchors[anchor]),
                    corners(matched[:, 2:4] * grid, matched[:, 4:6] * grid),
                )
                box = box + misses.mean()
                quality = 1 - self.gr * misses.detach().clamp(max=1)
                if self.best_iou_wins:
                    quality, order = quality.sort()
                    index = tuple(each[order] for each in index)
                wanted[index] = quality
                if (classes := logits.shape[1] - 5) > 1:
                    one_hot = F.one_hot(matched[:, 1].long(), classes).to(logits)
                    cls = cls + self.entropy(logits[:, 5:], one_hot)
            obj = obj + balance * self.entropy(level[..., 4], wanted)
        terms = torch.stack((box * self.hyp["box"], obj * self.hyp["obj"], cls * self.hyp["cls"]))
        return terms.sum(0, keepdim=True) * len(predictions[0]), self.items(terms)
