from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agrikern.cli.options import Device, Half, ImageSize, Out
from agrikern.cli.output import JsonPath, check_folders, print_table, progress, say, write_json
from agrikern.detect import runs
from agrikern.detect.extras import need_extra

if TYPE_CHECKING:
    from agrikern.detect.validation import Validation

Split = StrEnum("Split", ["train", "val", "test"])
CLASS_COLUMNS = {
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "ap50": "AP@0.5",
    "ap50_95": "AP@0.5:0.95",
}
MODEL_COLUMNS = {  # the header and the format of each entry of a summary
    "image_size": ("px", "d"),
    "precision": ("precision", ".3f"),
    "recall": ("recall", ".3f"),
    "f1": ("F1", ".3f"),
    "map50": ("mAP@0.5", ".3f"),
    "map50_95": ("mAP@0.5:0.95", ".3f"),
    "parameters": ("parameters", ",d"),
    "gflops": ("GFLOPs", ".2f"),
    "size_mib": ("MiB", ".1f"),
    "frames_per_second": ("frames/s", ".1f"),
}


def val(
    checkpoints: Annotated[
        list[Path],
        typer.Argument(
            exists=True, help="Ours, YOLOv5's or YOLOv7's, folders of runs, or exported files."
        ),
    ],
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
    csv: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the table of models to this file.")
    ] = None,
) -> None:
    """Score and compare models: precision, recall, mAP, parameters, GFLOPs, size and speed."""
    check_folders(json, csv)
    need_extra("detect")
    from agrikern.detect.dataset import Dataset
    from agrikern.detect.validation import validate_split

    files = {path: runs.best_of(path) for path in checkpoints}
    dataset = Dataset.read(data)
    photos = dataset.split(split)
    say(f"{split}: {photos}")
    results = {}
    for path, file in progress(files.items(), len(files), "models"):
        try:
            results[path] = validate_split(
                file,
                dataset,
                photos,
                image_size=image_size,
                batch_size=batch_size,
                max_detections=max_detections,
                device=device,
                half=half,
            )
        except (ValueError, OSError) as error:  # the other models are still scored
            say(f"agrikern: {error}", error=True)
    if not results:
        raise typer.Exit(2)

    if len(files) == 1:
        _print_classes(*results.values())
    _print_models(results, batch_size)
    records = [_record(path, result) for path, result in results.items()]
    write_json(json, **(records[0] if len(files) == 1 else {}), models=records)
    if csv:
        rows: list[Any] = [
            {"model": str(path), **result.summary()} for path, result in results.items()
        ]
        runs.write_csv(rows, csv)
    folder = runs.new_folder(out)
    _draw(results, folder, in_subfolders=len(files) > 1)
    say(f"The precision-recall curves and confusion matrices are in {folder}.")
    raise typer.Exit(0 if len(results) == len(files) else 1)


def _print_classes(result: "Validation") -> None:
    rows = [
        [s.name, str(s.labels), *(f"{getattr(s, key):.3f}" for key in CLASS_COLUMNS)]
        for s in (result.scores.mean, *result.scores.classes)
    ]
    print_table(["class", "labels", *CLASS_COLUMNS.values()], rows)


def _print_models(results: dict[Path, "Validation"], batch_size: int) -> None:
    rows = [
        [str(path), *(format(x, MODEL_COLUMNS[key][1]) for key, x in result.summary().items())]
        for path, result in results.items()
    ]
    print_table(["model", *(header for header, _ in MODEL_COLUMNS.values())], rows)
    confidences = ", ".join(f"{result.scores.confidence:.3f}" for result in results.values())
    devices = " and ".join(sorted({str(result.device) for result in results.values()}))
    say(f"Precision, recall and F1 are at confidence {confidences}.")
    say(f"Frames per second are at batch {batch_size} on {devices}, NMS included.")


def _record(path: Path, result: "Validation") -> dict[str, Any]:
    scores = result.scores
    return {
        "model": str(path),
        "images": result.images,
        "labels": scores.mean.labels,
        **result.summary(),
        "confidence": scores.confidence,
        "classes": [{k: v for k, v in asdict(s).items() if k != "curve"} for s in scores.classes],
        "confusion": [
            {"labelled": labelled, "detected": detected, "count": count}
            for (labelled, detected), count in scores.confusion.most_common()
        ],
    }


def _draw(results: dict[Path, "Validation"], folder: Path, in_subfolders: bool) -> None:
    from agrikern.detect.plots import plot_confusion, plot_precision_recall
    from agrikern.detect.preparation import unique_stems

    named = [path.absolute().parent if path.name == runs.BEST else path for path in results]
    for stem, result in zip(unique_stems(named), results.values(), strict=True):
        own = folder / stem if in_subfolders else folder
        own.mkdir(exist_ok=True)
        plot_precision_recall(result.scores, result.names, own / "precision-recall.png")
        plot_confusion(result.scores, result.names, own / "confusion-matrix.png")
