"""Scores a detector on labelled photos."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from agrikern.detect.dataset import Sample
from agrikern.detect.inference import Finder, Thresholds, rescaled
from agrikern.detect.metrics import Scores, score

THRESHOLDS = Thresholds(confidence=0.001, iou=0.6, multi_label=True)
USUAL_LIMIT = 300  # detections a photo, as in YOLOv5


def validate(
    finder: Finder, samples: Sequence[Sample], names: Sequence[str], size: int, batch_size: int
) -> Scores:
    """As in YOLOv5, batches are rectangles of photos of like shape, with half a stride to spare."""
    ordered = sorted(samples, key=lambda sample: sample.size[1] / sample.size[0])
    # A fixed limit would cap the recall of crowded photos.
    limit = max(USUAL_LIMIT, *(2 * len(sample.boxes) for sample in samples))
    found = []
    truths = []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for first in range(0, len(ordered), batch_size):
            batch = ordered[first : first + batch_size]
            photos = list(pool.map(lambda sample: sample.photo(size), batch))
            detections = finder(photos, margin=0.5, default_limit=limit)
            for sample, photo, boxes in zip(batch, photos, detections, strict=True):
                found.append(rescaled(boxes, photo, sample.size))
                label, corners = sample.boxes.split((1, 4), 1)
                truths.append(
                    torch.cat(
                        (corners * torch.tensor(sample.size * 2), torch.ones_like(label), label), 1
                    )
                )
    return score(found, truths, names)
