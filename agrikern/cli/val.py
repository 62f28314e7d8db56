from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from agrikern.cli.options import (
    Checkpoint,
    Device,
    Half,
    ImageSize,
    Out,
    need_detect_extra,
)
from agrikern.cli.output import JsonPath, check_folders, print_table, say, write_json
from agrikern.detect.runs import new_folder
from agrikern.models import load

Split = StrEnum("Split", ["train", "val", "test"])
COLUMNS = {
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "ap50": "AP@0.5",
    "ap50_95": "AP@0.5:0.95",
}


def val(
    checkpoint: Checkpoint,
    data: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="The data.yaml.")],
    split: Split = Split.val,
    image_size: ImageSize = None,
    batch_size: Annotated[int, typer.Option(min=1)] = 8,
    max_detections: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Per photo, in place of COCO's 100. Default: 300, or twice the labels of the most "
            "crowded photo if that is more.",
        ),
    ] = None,
    device: Device = "auto",
    half: Half = False,
    out: Out = Path("runs/val"),
    json: JsonPath = None,
) -> None:
    """Score a checkpoint: precision, recall, F1, AP per class, mAP and speed."""
    check_folders(json)
    need_detect_extra()
    from agrikern.detect.dataset import Dataset
    from agrikern.detect.inference import Finder, pick_device
    from agrikern.detect.plots import plot_precision_recall
    from agrikern.detect.validation import THRESHOLDS, validate

    model, dataset = load(checkpoint).to(pick_device(device)), Dataset.read(data)
    names, own = dataset.names, list(model.names.values())
    if len(names) != model.nc or (names != own and sorted(names) == sorted(own)):
        raise ValueError(
            f"{data} has {len(names)} classes and {checkpoint} has {model.nc}; they must be the "
            "same, in the same order"
        )
    photos, size = dataset.split(split), image_size or model.image_size
    say(f"{split}: {photos}")
    finder = Finder(model, replace(THRESHOLDS, max_detections=max_detections), half)
    finder.warm_up(size)
    scores = validate(finder, photos.samples, names, size, batch_size)

    rows = [
        [s.name, str(s.labels), *(f"{getattr(s, key):.3f}" for key in COLUMNS)]
        for s in (scores.mean, *scores.classes)
    ]
    print_table(["class", "labels", *COLUMNS.values()], rows)
    speed, plot = len(photos.samples) / finder.seconds, new_folder(out) / "precision-recall.png"
    plot_precision_recall(scores, names, plot)
    say(
        f"Precision, recall and F1 are at confidence {scores.confidence:.3f}. The curves are in "
        f"{plot}."
    )
    say(
        f"{speed:.1f} frames per second at {size} px and batch {batch_size} on {finder.device}, "
        "NMS included."
    )
    mean, *classes = (
        {k: v for k, v in asdict(s).items() if k != "curve"} for s in (scores.mean, *scores.classes)
    )
    write_json(
        json,
        images=len(photos.samples),
        image_size=size,
        **{key: mean[key] for key in ("labels", "precision", "recall", "f1")},
        map50=mean["ap50"],
        map50_95=mean["ap50_95"],
        confidence=scores.confidence,
        frames_per_second=speed,
        classes=classes,
    )
