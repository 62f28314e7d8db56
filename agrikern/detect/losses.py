"""YOLOv5's and YOLOv7's detection losses, with the hosts' arguments and results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agrikern.detect import simota
from agrikern.detect.matching import Grids, Matches, corners, match, predicted_boxes
from agrikern.ops import focal_loss
from agrikern.ops.autograd import first_order
from agrikern.ops.box_loss import box_loss as loss_of_boxes
from agrikern.ops.box_loss.reference import KINDS
from agrikern.program import replay
from agrikern.program.plan import signature
from agrikern.runtime import cuda_graphs
from agrikern.runtime.backend import (
    autocast_dtype,
    current_backend,
    needs_reference,
    without_autocast,
)
from agrikern.runtime.maps import check_floating, widened, with_huge_pages
from agrikern.runtime.triton_launch import power_of_two

# What `model.hyp` leaves out. The three gains are for 80 classes, 640 pixels and three levels.
DEFAULTS = {
    "box": 0.05,
    "obj": 1.0,
    "cls": 0.5,
    "obj_pw": 1.0,
    "cls_pw": 1.0,
    "anchor_t": 4.0,
    "fl_gamma": 0.0,
    "label_smoothing": 0.0,
}
MIN_PADDED_TARGETS = 256

# From predicted and true corner boxes, [n, 4] in cells, to n losses of the form 1 − IoU + penalty.
BoxLoss = Callable[[Tensor, Tensor], Tensor]


class FocalLoss(nn.Module):
    """Focal weighting around a `BCEWithLogitsLoss`, whose reduction and `pos_weight` it takes."""

    def __init__(
        self, loss_fcn: nn.BCEWithLogitsLoss, gamma: float = 1.5, alpha: float = 0.25
    ) -> None:
        super().__init__()
        pos_weight = getattr(loss_fcn, "pos_weight", None)
        if (
            type(loss_fcn) is not nn.BCEWithLogitsLoss
            or loss_fcn.weight is not None
            or (pos_weight is not None and pos_weight.numel() != 1)
        ):
            raise ValueError(
                "loss_fcn must be a BCEWithLogitsLoss with no weight, and one pos_weight at most"
            )
        self.gamma = gamma
        self.alpha = alpha
        self.reduction = loss_fcn.reduction
        self.pos_weight = 1.0 if pos_weight is None else float(pos_weight)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return focal_loss(logits, targets, self.gamma, self.alpha, self.pos_weight, self.reduction)


def _matched_logits(levels: Sequence[Tensor], rows: Sequence[Tensor]) -> Tensor:
    pairs = zip(levels, rows, strict=True)
    return widened(torch.cat([level.flatten(0, 3).index_select(0, row) for level, row in pairs]))


class _Read(torch.autograd.Function):
    """The matched rows, and each level's objectness. Backward writes each gradient once."""

    @staticmethod
    def forward(ctx: Any, rows: Sequence[Tensor], *levels: Tensor) -> tuple[Tensor, ...]:
        ctx.rows = rows
        ctx.shapes = [level.shape for level in levels]
        ctx.dtype = levels[0].dtype
        objectness = (widened(level[..., 4].flatten()).contiguous() for level in levels)
        return _matched_logits(levels, rows), *objectness

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Any, of_matched: Tensor, *dense: Tensor) -> tuple[Tensor | None, ...]:
        sparse = of_matched.to(ctx.dtype).split([len(row) for row in ctx.rows])
        grads = []
        for shape, row, everywhere, matched in zip(
            ctx.shapes, ctx.rows, dense, sparse, strict=True
        ):
            grad = with_huge_pages(matched.new_empty((len(everywhere), shape[4]))).zero_()
            grad[:, 4] = everywhere
            grads.append(grad.index_add_(0, row, matched).view(shape))
        return None, *grads


class ComputeLoss:
    """YOLOv5's loss. It reads `model.hyp` and the head's anchors, and never waits for a GPU.

    `box_loss` is "ciou", "siou" or a `BoxLoss` function. The default is the one in the model's
    YAML, or else "ciou". A function sees real matches only, which costs a GPU one wait.
    """

    def __init__(
        self, model: Any, autobalance: bool = False, box_loss: str | BoxLoss | None = None
    ) -> None:
        # The hosts set `hyp` and `gr` on the DDP wrapper, where there is one.
        outer = model
        parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
        model = model.module if parallel else model
        self.hyp = DEFAULTS | getattr(model, "hyp", {}) | getattr(outer, "hyp", {})
        self.gr = getattr(outer, "gr", 1.0)  # the IoU's share in the objectness target
        self.box_loss = box_loss or getattr(model, "yaml", {}).get("box_loss", "ciou")
        if self.box_loss not in KINDS and not callable(self.box_loss):
            raise ValueError(
                f"box_loss must be one of {', '.join(KINDS)} or a function, got {self.box_loss!r}"
            )
        self.head = model.model[-1]
        levels = len(self.head.anchors)
        balance = (4.0, 1.0, 0.4) if levels == 3 else (4.0, 1.0, 0.25, 0.06, 0.02)[:levels]
        self.balance = torch.tensor(balance, device=self.head.anchors.device)
        self._pivot = self.head.stride.tolist().index(16) if autobalance else None
        self._replayer = replay.Replayer()

    def __call__(self, predictions: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        """The total times the batch size, [1], and the detached box, objectness and class terms.

        `targets` is [T, 6]: image, class, and centre and size as shares of the image.
        """
        targets, anchors, grids = self._prepare(predictions, targets)
        if callable(self.box_loss):  # a user's code may have state, so it is never replayed
            return self._total([*predictions, targets, anchors, *grids], compact=True)
        if not cuda_graphs.GraphPool.serves(targets.device) or needs_reference(*predictions):
            return self._total([*predictions, targets, anchors, *grids], compact=targets.is_cpu)
        # Rows of zeros match no anchor, and leave few sizes for the graphs to be recorded at.
        rows = power_of_two(max(len(targets), MIN_PADDED_TARGETS))
        tensors = [*predictions, F.pad(targets, (0, 0, 0, rows - len(targets))), anchors, *grids]
        if self._pivot is None and replay.may_replay(targets.device):
            settings = [self.hyp[name] for name in DEFAULTS], self.gr, self.box_loss
            key = signature(tensors), repr(settings), torch.is_grad_enabled(), current_backend()
            result = self._replayer(
                (key, autocast_dtype(targets), replay.gpu_settings()),
                lambda inputs, _: self._total(inputs, compact=False),
                inputs=tensors,
                weights=[self.balance],
            )
            if result is not replay.NOT_REPLAYED:
                return result
        return self._total(tensors, compact=False)

    def _total(self, tensors: Sequence[Tensor], compact: bool) -> tuple[Tensor, Tensor]:
        *predictions, targets, anchors, sizes, first_rows, shifts = tensors
        grids = Grids(sizes=sizes, first_rows=first_rows, shifts=shifts)
        matches = match(targets, anchors, grids, self.hyp["anchor_t"], compact=compact)
        terms = self._terms(predictions, targets, anchors, grids, matches)
        return terms.sum(0, keepdim=True) * len(predictions[0]), terms.detach()

    def _prepare(
        self, predictions: Sequence[Tensor], targets: Tensor
    ) -> tuple[Tensor, Tensor, Grids]:
        levels, count, _ = self.head.anchors.shape
        shapes = tuple(getattr(level, "shape", torch.Size()) for level in predictions)
        if len(shapes) != levels or any(len(shape) != 5 or shape[1] != count for shape in shapes):
            raise ValueError(
                f"predictions must be the model's training output: {levels} tensors of "
                f"[batch, {count}, height, width, 5 + classes], got {list(map(tuple, shapes))}"
            )
        if check_floating("targets", targets).ndim != 2 or targets.shape[1] != 6:
            raise ValueError(f"targets must have shape (n, 6), got {tuple(targets.shape)}")
        like = widened(predictions[0].new_empty(0))
        if targets.is_cpu:
            for column, (name, limit) in enumerate(
                (("image", shapes[0][0]), ("class", shapes[0][4] - 5))
            ):
                if not bool(((targets[:, column] >= 0) & (targets[:, column] < limit)).all()):
                    raise ValueError(f"each target's {name} must be from 0 to {limit - 1}")
        return targets.to(like), self.head.anchors.to(like), Grids.of(shapes, like.device)

    def _cross_entropy(
        self, logits: Tensor, targets: Tensor, weight: str, reduction: str = "none"
    ) -> Tensor:
        gamma = self.hyp["fl_gamma"]
        return focal_loss(
            logits, targets, gamma, 0.25 if gamma else None, self.hyp[weight], reduction
        )

    def _box_losses(self, boxes: Tensor, truths: Tensor) -> Tensor:
        if not callable(self.box_loss):
            return loss_of_boxes(boxes, truths, self.box_loss)
        if not len(boxes):
            return boxes.sum(1)
        losses = self.box_loss(boxes, truths)
        if not isinstance(losses, Tensor) or losses.shape not in ((len(boxes),), (len(boxes), 1)):
            got = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(f"box_loss must give one loss a box, ({len(boxes)},), got {got}")
        if boxes.requires_grad and not losses.requires_grad:
            raise ValueError("box_loss must be differentiable in the predicted boxes")
        return losses.flatten().to(boxes.dtype)

    def _terms(
        self,
        predictions: Sequence[Tensor],
        targets: Tensor,
        anchors: Tensor,
        grids: Grids,
        matches: Matches,
    ) -> Tensor:
        logits, *objectness = _Read.apply(matches.row.split(list(matches.counts)), *predictions)
        with without_autocast(logits):
            matched = targets.index_select(0, matches.target)
            sizes = grids.sizes.index_select(0, matches.level)
            truths = corners(matched[:, 2:4] * sizes - matches.cell, matched[:, 4:6] * sizes)
            misses = self._box_losses(predicted_boxes(logits, matches, anchors), truths)
            shares = _shares(matches, misses)
            box = misses.dot(shares)

            cls = torch.zeros_like(box)
            if (classes := logits.shape[1] - 5) > 1:
                low = self.hyp["label_smoothing"] / 2
                one_hot = torch.full_like(logits[:, 5:], low).scatter_(
                    1, matched[:, 1:2].long(), 1 - low
                )
                cls = (
                    self._cross_entropy(logits[:, 5:], one_hot, "cls_pw").sum(1).dot(shares)
                    / classes
                )

            quality = 1 - self.gr * misses.detach().clamp(max=1)
            rows = matches.row + grids.first_rows.index_select(0, matches.level)
            lengths = [len(level) for level in objectness]
            wanted = _last_writes(sum(lengths), rows, quality, matches.valid).split(lengths)
            pairs = zip(objectness, wanted, strict=True)
            levels = torch.stack([self._cross_entropy(*pair, "obj_pw", "mean") for pair in pairs])
            obj = levels.dot(self.balance.to(levels))
        if self._pivot is not None:
            balance = self.balance.to(levels) * 0.9999 + 0.0001 / levels.detach()
            self.balance = balance / balance[self._pivot]
        return torch.stack((box * self.hyp["box"], obj * self.hyp["obj"], cls * self.hyp["cls"]))


def _shares(matches: Matches, like: Tensor) -> Tensor:
    """Each match's weight in the mean over its level."""
    if matches.valid is None:
        return torch.cat([like.new_full((count,), 1 / max(count, 1)) for count in matches.counts])
    valid = matches.valid.view(len(matches.counts), matches.counts[0]).to(like.dtype)
    return (valid / valid.sum(1, keepdim=True).clamp(min=1)).flatten()


def _last_writes(size: int, rows: Tensor, values: Tensor, valid: Tensor | None) -> Tensor:
    """Zeros, with `values` at `rows`. Of several at one row the last stays, on any device."""
    turn = torch.arange(1, len(rows) + 1, dtype=torch.int32, device=rows.device)
    turn = turn if valid is None else turn * valid
    last = turn.new_zeros(size).scatter_reduce_(0, rows, turn, "amax")
    winners = torch.cat((values.new_zeros(1), values)).index_select(0, last.index_select(0, rows))
    # The same memory: it is zero but at `rows`, and the scatter overwrites those.
    return last.view(torch.float32).to(values.dtype).scatter_(0, rows, winners)


class ComputeLossOTA(ComputeLoss):
    """YOLOv7's loss: YOLOv5's matches are candidates, which go to the targets that fit best."""

    def __call__(
        self, predictions: Sequence[Tensor], targets: Tensor, images: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `ComputeLoss`, with the sum as a fourth term. The grids make `images` unnecessary."""
        targets, anchors, grids = self._prepare(predictions, targets)
        with torch.no_grad(), without_autocast(targets):
            matches = match(targets, anchors, grids, self.hyp["anchor_t"], compact=True)
            logits = _matched_logits(predictions, matches.row.split(list(matches.counts)))
            # Shares of the image, in which an IoU is the same as in pixels.
            boxes = predicted_boxes(logits, matches, anchors) + matches.cell.repeat(1, 2)
            boxes /= grids.sizes[matches.level].repeat(1, 2)
            truths = corners(targets[:, 2:4], targets[:, 4:6])
            matches = simota.assign(matches, boxes, logits, targets, truths)
        terms = self._terms(predictions, targets, anchors, grids, matches)
        total = terms.sum(0, keepdim=True)
        return total * len(predictions[0]), torch.cat((terms, total)).detach()
