"""COCO's average precision, and precision and recall at the confidence with the best F1."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from torch import Tensor

from agrikern.models.nms import box_iou

RECALLS = np.arange(1001) / 1000  # every tenth is one of COCO's
CONFIDENCES = np.linspace(0, 1, 1000)
CONFUSION_IOU = 0.5

# Counts by (labelled class, detected class). None is the background.
Confusion = Counter[tuple[int | None, int | None]]


@dataclass(frozen=True)
class Score:
    name: str
    labels: int
    precision: float
    recall: float
    f1: float
    ap50: float
    ap50_95: float
    curve: Sequence[float] = field(default=(), repr=False)  # precision at 101 recalls, IoU 0.5


@dataclass(frozen=True)
class Scores:
    mean: Score  # over the classes that have labels
    classes: list[Score]
    confidence: float
    confusion: Confusion  # at that confidence

    @property
    def fitness(self) -> float:
        return 0.1 * self.mean.ap50 + 0.9 * self.mean.ap50_95


def _as_coco(per_image: Sequence[Tensor], classes: int) -> Any:
    """Rows are (x1, y1, x2, y2, score, class)."""
    rows = [(image, *row) for image, boxes in enumerate(per_image, 1) for row in boxes.tolist()]
    annotations = [
        {
            "id": number,
            "image_id": image,
            "category_id": int(label) + 1,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
            "score": score,
            "iscrowd": 0,
        }
        for number, (image, x1, y1, x2, y2, score, label) in enumerate(rows, 1)
    ]
    images, categories = ([{"id": i + 1} for i in range(n)] for n in (len(per_image), classes))
    return COCO({"images": images, "categories": categories, "annotations": annotations})


def score(found: Sequence[Tensor], truths: Sequence[Tensor], names: Sequence[str]) -> Scores:
    """Each image has a tensor of (x1, y1, x2, y2, score, class) rows in both lists."""
    evaluator = COCOeval_faster(
        _as_coco(truths, len(names)),
        _as_coco(found, len(names)),
        "bbox",
        print_function=lambda *_: None,
    )
    options = evaluator.params
    options.recThrs = RECALLS
    options.maxDets = [max(1, *map(len, found))]
    options.areaRng = [[0, 1e12]]
    options.areaRngLbl = ["all"]
    evaluator.evaluate()
    evaluator.accumulate()
    # [IoU, recall, class]: the precision, and the confidence at which that recall is reached.
    precisions, reached = (
        np.asarray(evaluator.eval[key])[..., 0, 0] for key in ("precision", "scores")
    )

    detections, labels = (
        np.concatenate([boxes.numpy() for boxes in part]) for part in (found, truths)
    )
    counts = np.bincount(labels[:, 5].astype(int), minlength=len(names))
    present = counts.nonzero()[0].tolist()
    if not len(present):
        raise ValueError("the images have no labelled box to score against")
    curves = np.zeros((3, len(present), len(CONFIDENCES)))  # precision, recall and F1
    for column, label in enumerate(present):
        kept = _at_least(detections[detections[:, 5] == label, 4])
        steps = _at_least(reached[0, 1:, label][precisions[0, 1:, label] > 0])
        hits = np.minimum(np.ceil(RECALLS[steps] * counts[label] - 1e-9), kept)
        curves[:, column] = (
            hits / np.maximum(kept, 1),
            hits / counts[label],
            2 * hits / (kept + counts[label]),
        )
    best = curves[2].mean(0).argmax()
    average = precisions[:, ::10, present]
    table = np.stack([*curves[:, :, best], average[0].mean(0), average.mean((0, 1))], 1)

    def row(name: str, labels: int, values: Any, curve: Any) -> Score:
        precision, recall, f1, ap50, ap50_95 = values.tolist()
        return Score(name, int(labels), precision, recall, f1, ap50, ap50_95, curve.tolist())

    classes = [row(names[k], counts[k], table[i], average[0, :, i]) for i, k in enumerate(present)]
    confidence = float(CONFIDENCES[best])
    return Scores(
        mean=row("all", counts.sum(), table.mean(0), average[0].mean(1)),
        classes=classes,
        confidence=confidence,
        confusion=_confusion(found, truths, confidence),
    )


def _confusion(found: Sequence[Tensor], truths: Sequence[Tensor], confidence: float) -> Confusion:
    """By falling score, a detection takes the free label that it overlaps most, of any class."""
    counts: Confusion = Counter()
    for detections, labels in zip(found, truths, strict=True):
        kept = detections[detections[:, 4] >= confidence]
        kept = kept[kept[:, 4].argsort(descending=True, stable=True)]
        iou = box_iou(kept[:, :4], labels[:, :4])
        close = iou >= CONFUSION_IOU
        overlaps = zip(close.nonzero().tolist(), iou[close].tolist(), strict=True)
        missed = dict(enumerate(labels[:, 5].long().tolist()))
        unmatched = dict(enumerate(kept[:, 5].long().tolist()))
        for (row, label), _ in sorted(overlaps, key=lambda pair: (pair[0][0], -pair[1])):
            if row in unmatched and label in missed:
                counts[missed.pop(label), unmatched.pop(row)] += 1
        counts.update((labelled, None) for labelled in missed.values())
        counts.update((None, detected) for detected in unmatched.values())
    return counts


def _at_least(scores: Any) -> Any:
    """How many scores reach each of CONFIDENCES."""
    return len(scores) - np.searchsorted(np.sort(scores), CONFIDENCES)
