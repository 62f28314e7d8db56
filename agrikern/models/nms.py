"""Non-maximum suppression, which never gives up on an image.

Every step depends on the data, so a GPU's rows come to the CPU in one copy, which is the one wait.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

MAX_CANDIDATES = 30_000  # per image, best first, as in the hosts
BLOCK = 512  # candidates compared at once: the IoU matrix stays in L2
ROUNDING = 0.01  # how far a quantised or approximate sigmoid may pass 0 and 1


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """[n, m] for corner boxes [n, 4] and [m, 4]."""
    (ax1, ay1, ax2, ay2) = a.T[:, :, None]
    (bx1, by1, bx2, by2) = b.T.contiguous()
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp_(min=0)
    overlap = width * (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp_(min=0)
    return overlap / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - overlap)


@functools.cache
def _torchvision_nms() -> Callable[[Tensor, Tensor, float], Tensor] | None:
    try:
        from torchvision.ops import nms

        nms(torch.zeros(0, 4, device="cpu"), torch.zeros(0, device="cpu"), 0.5)
    except Exception:  # absent, or built for another PyTorch, which fails in many ways
        return None
    return nms


def _clashes(a: Tensor, b: Tensor, threshold: float, agnostic: bool) -> Tensor:
    close = box_iou(a[:, :4], b[:, :4]) > threshold
    return close if agnostic else close & (a[:, 5, None] == b[:, 5])


def _survivors(block: Tensor, threshold: float, agnostic: bool) -> Tensor:
    """A mask of the rows that no better survivor overlaps."""
    if nms := _torchvision_nms():
        stays = torch.zeros_like(block[:, 0], dtype=torch.bool)
        groups = torch.zeros_like(block[:, 5]) if agnostic else block[:, 5]
        for group in groups.unique():
            members = (groups == group).nonzero()[:, 0]
            # Ranks for scores, so that ties keep their order.
            stays[members[nms(block[members, :4], -members.float(), threshold)]] = True
        return stays
    beats = _clashes(block, block, threshold, agnostic).triu_(1)
    # Each round settles at least the next box, and the fixed point is the greedy result.
    stays = torch.ones_like(block[:, 0], dtype=torch.bool)
    while not stays.equal(settled := ~beats[stays].any(0)):
        stays = settled
    return stays


def _suppress(found: Tensor, threshold: float, agnostic: bool, limit: int) -> Tensor:
    """Greedy suppression of [n, 6] rows that are sorted by score. It stops at the limit."""
    kept = found[:0]
    for block in found.split(BLOCK):
        if len(kept):
            block = block[~_clashes(kept, block, threshold, agnostic).any(0)]
        kept = torch.cat((kept, block[_survivors(block, threshold, agnostic)]))
        if len(kept) >= limit:
            break
    return kept[:limit]


def _other_format(sign: str) -> ValueError:
    return ValueError(
        "prediction must hold YOLOv5's or YOLOv7's decoded rows of (x, y, width, height, "
        f"objectness, class probabilities), but {sign}. For an ultralytics model, use its own NMS"
    )


def _rows_of(prediction: Any) -> Tensor:
    rows, *rest = (
        prediction if isinstance(prediction, tuple | list) and prediction else [prediction]
    )
    if not isinstance(rows, Tensor) or rows.ndim != 3 or rows.shape[2] < 6:
        got = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
        raise ValueError(f"prediction must be [batch, rows, 5 + classes] from eval mode, got {got}")
    if any(isinstance(part, dict | Tensor) for part in rest):
        raise _other_format("it comes with the outputs of another kind of head")
    return rows


def _check_rows(rows: Tensor) -> None:
    _check_probabilities(rows[..., 4], "an objectness")
    # End-to-end heads give (x1, y1, x2, y2, score, class). No sigmoid is 0 at a detection.
    if rows.shape[2] == 6:
        last = rows[..., 5]
        if last.equal(last.round()) and (rows[..., 4][last == 0] > 0).any():
            raise _other_format("its last column holds class numbers")


def _check_probabilities(values: Tensor, name: str) -> None:
    """NaN passes: a model that has not settled may give it, and it passes no threshold."""
    outside = values[(values < -ROUNDING) | (values > 1 + ROUNDING)]
    if len(outside):
        raise _other_format(f"it has {name} of {outside[0].item():g}")


@torch.no_grad()
def non_max_suppression(
    prediction: Tensor | tuple[Tensor, list[Tensor]],
    confidence: float = 0.25,
    iou: float = 0.45,
    classes: Sequence[int] | None = None,
    agnostic: bool = False,
    multi_label: bool = False,
    max_detections: int = 300,
) -> list[Tensor]:
    """From a detector's eval output to one [n, 6] tensor per image, best first.

    A row is (x1, y1, x2, y2, score, class), and a score is objectness × class probability.
    """
    given = _rows_of(prediction)
    rows = given.cpu()
    _check_rows(rows)
    for name, value in (("confidence", confidence), ("iou", iou)):
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be between 0 and 1, got {value}")
    if max_detections < 1:
        raise ValueError(f"max_detections must be positive, got {max_detections}")

    results = []
    for image in rows:
        image = image[image[:, 4] > confidence].float()
        _check_probabilities(image[:, 5:], "a class probability")
        scores = image[:, 5:] * image[:, 4:5]
        if multi_label:
            row, label = (scores > confidence).nonzero().T
        else:
            best, label = scores.max(1)
            row = (best > confidence).nonzero()[:, 0]
            label = label[row]
        if classes is not None:
            wanted = torch.isin(label, label.new_tensor(list(classes)))
            row = row[wanted]
            label = label[wanted]
        score, order = scores[row, label].sort(descending=True, stable=True)
        score = score[:MAX_CANDIDATES]
        order = order[:MAX_CANDIDATES]
        center = image[row[order], :2]
        half = image[row[order], 2:4] / 2
        found = torch.cat((center - half, center + half, score[:, None], label[order, None]), 1)
        results.append(_suppress(found, iou, agnostic, max_detections))
    return [found.to(given.device, non_blocking=True) for found in results]
