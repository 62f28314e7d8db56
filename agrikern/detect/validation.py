"""Scores a detector on labelled photos."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.detect import runs
from agrikern.detect.cost import Cost
from agrikern.detect.dataset import Dataset, Sample, Split
from agrikern.detect.losses import ComputeLoss
from agrikern.detect.metrics import Scores, score
from agrikern.detect.networks import Source
from agrikern.detect.predictor import Batch, Predictor
from agrikern.models import Detector
from agrikern.models.letterboxing import GREY

USUAL_LIMIT = 300  # detections a photo, as in YOLOv5
MARGIN = 0.5  # strides to spare around a batch, as in YOLOv5


class Evaluation(NamedTuple):
    scores: Scores
    seconds: float  # from the resized photos to their boxes
    losses: list[float]  # the box, objectness and class terms, if a loss was given


@dataclass(frozen=True)
class Validation:
    """One model's results on one split."""

    scores: Scores
    cost: Cost
    names: list[str]
    images: int
    image_size: int
    frames_per_second: float
    device: torch.device

    def summary(self) -> dict[str, float]:
        """The model's row in a comparison."""
        mean = self.scores.mean
        return {
            "image_size": self.image_size,
            "precision": mean.precision,
            "recall": mean.recall,
            "f1": mean.f1,
            "map50": mean.ap50,
            "map50_95": mean.ap50_95,
            **self.cost._asdict(),
            "frames_per_second": self.frames_per_second,
        }


def validate(
    checkpoint: Source, data: str | PathLike[str], *, split: str = "val", **options: Any
) -> Validation:
    """Scores a checkpoint, a run's folder, an exported file or a Detector on a data.yaml's split.

    The options are Predictor's `image_size`, `batch_size`, `max_detections`, `device` and `half`.
    """
    dataset = Dataset.read(Path(data))
    return validate_split(checkpoint, dataset, dataset.split(split), **options)


def validate_split(
    checkpoint: Source,
    dataset: Dataset,
    photos: Split,
    *,
    image_size: int | None = None,
    batch_size: int = 8,
    max_detections: int | None = None,
    device: str = "auto",
    half: bool = False,
) -> Validation:
    """For several models, so that the split is read and checked once."""
    is_model = isinstance(checkpoint, Detector)
    predictor = scoring_predictor(
        runs.best_of(Path(checkpoint)) if isinstance(checkpoint, str | PathLike) else checkpoint,
        photos.samples,
        image_size=image_size,
        batch_size=batch_size,
        max_detections=max_detections,
        device=device,
        half=half,
    )
    names = dataset.names
    own = list(predictor.names.values())
    if len(names) != len(own) or (names != own and sorted(names) == sorted(own)):
        raise ValueError(
            f"{dataset.file} has {len(names)} classes and {'the model' if is_model else checkpoint}"
            f" has {len(own)}; they must be the same, in the same order"
        )
    # Planning, and a GPU's compiling and first-use checks, stay out of the speed.
    first = next(_batches(photos.samples, batch_size))
    blanks = [torch.full_like(sample.photo(predictor.image_size), GREY) for sample in first]
    predictor.run_batch(blanks, sizes=[sample.size for sample in first], margin=MARGIN)
    evaluation = evaluate(predictor, photos.samples, names)
    return Validation(
        scores=evaluation.scores,
        cost=predictor.network.cost(predictor.padded(predictor.image_size)),
        names=names,
        images=len(photos.samples),
        image_size=predictor.image_size,
        frames_per_second=len(photos.samples) / evaluation.seconds,
        device=predictor.network.device,
    )


def scoring_predictor(
    source: Source, samples: Sequence[Sample], max_detections: int | None = None, **options: Any
) -> Predictor:
    """With YOLOv5's thresholds. Its fixed limit would cap the recall of crowded photos."""
    if max_detections is None:
        max_detections = max(USUAL_LIMIT, *(2 * len(sample.boxes) for sample in samples))
    return Predictor(
        source,
        confidence=0.001,
        iou=0.6,
        multi_label=True,
        max_detections=max_detections,
        **options,
    )


def _batches(samples: Sequence[Sample], batch_size: int) -> Iterator[list[Sample]]:
    """As in YOLOv5, each holds photos of like shape."""
    ordered = sorted(samples, key=lambda sample: sample.size[1] / sample.size[0])
    for first in range(0, len(ordered), batch_size):
        yield ordered[first : first + batch_size]


def evaluate(
    predictor: Predictor,
    samples: Sequence[Sample],
    names: Sequence[str],
    loss: ComputeLoss | None = None,
) -> Evaluation:
    found = []
    truths: list[Tensor] = []
    seconds = 0.0
    terms = []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for group in _batches(samples, predictor.batch_size):
            photos = list(pool.map(lambda sample: sample.photo(predictor.image_size), group))
            start = time.perf_counter()
            batch = predictor.run_batch(photos, [sample.size for sample in group], margin=MARGIN)
            seconds += time.perf_counter() - start
            found += [detections.rows for detections in batch.detections]
            truths += map(_truths, group)
            if loss:
                with torch.no_grad():
                    terms.append(loss(batch.logits, _targets(group, photos, batch))[1][:3])
    losses = torch.stack(terms).mean(0).tolist() if terms else []
    return Evaluation(scores=score(found, truths, names), seconds=seconds, losses=losses)


def _truths(sample: Sample) -> Tensor:
    """The labels as detections of score 1."""
    label, corners = sample.boxes.split((1, 4), 1)
    return torch.cat((corners * torch.tensor(sample.size * 2), torch.ones_like(label), label), 1)


def _targets(samples: Sequence[Sample], photos: Sequence[Tensor], batch: Batch) -> Tensor:
    """The labels as a loss takes them: image, class, centre and size as shares of the input."""
    targets = []
    for index, (sample, photo) in enumerate(zip(samples, photos, strict=True)):
        label, corners = sample.boxes.split((1, 4), 1)
        pixels = corners * torch.tensor((photo.shape[2], photo.shape[1]) * 2)
        placed = pixels + torch.tensor(batch.corners[index] * 2)
        low, high = (placed / torch.tensor(batch.size * 2)).split(2, 1)
        image = torch.full_like(label, index)
        targets.append(torch.cat((image, label, (low + high) / 2, high - low), 1))
    return torch.cat(targets)
