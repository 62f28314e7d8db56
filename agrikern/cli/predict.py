from pathlib import Path
from typing import Annotated

import typer

from agrikern.cli.options import Device, Half, ImageSize, Out, Overlap
from agrikern.cli.output import JsonPath, check_folders, printable, progress, say, write_json
from agrikern.detect.extras import need_extra
from agrikern.detect.predictor import Predictor
from agrikern.detect.runs import new_folder


def predict(
    checkpoint: Annotated[
        Path,
        typer.Argument(exists=True, dir_okay=False, help="Ours, YOLOv5's, YOLOv7's, or an export."),
    ],
    inputs: Annotated[
        list[Path],
        typer.Argument(
            exists=True, help="Photos, folders of photos, videos, or a camera such as /dev/video0."
        ),
    ],
    confidence: Annotated[float, typer.Option(min=0, max=1)] = 0.25,
    iou: Annotated[float, typer.Option(min=0, max=1, help="Of non-maximum suppression.")] = 0.45,
    image_size: ImageSize = None,
    tile: Annotated[
        int | None,
        typer.Option(min=32, max=8192, help="Slice each photo into tiles of this many pixels."),
    ] = None,
    overlap: Overlap = 0.2,
    batch_size: Annotated[int, typer.Option(min=1, help="Of tiles.")] = 8,
    max_detections: Annotated[
        int | None, typer.Option(min=1, help="Per photo, frame or tile. Default: no limit.")
    ] = None,
    pictures: Annotated[bool, typer.Option(help="Write the annotated pictures and videos.")] = True,
    device: Device = "auto",
    half: Half = False,
    out: Out = Path("runs/predict"),
    json: JsonPath = None,
) -> None:
    """Find and count objects. Writes annotated pictures and videos, and predictions.json."""
    check_folders(json)
    need_extra("detect")
    from agrikern.detect.folders import gather_photos, is_video, phrases
    from agrikern.detect.prediction import Prediction
    from agrikern.detect.report import Report

    videos = list({path.resolve(): path for path in inputs if is_video(path)}.values())
    photos, skipped = gather_photos(path for path in inputs if not is_video(path))
    if skipped:
        say(f"Not taken as photos: {', '.join(phrases(skipped))}.")
    if not photos and not videos:
        raise ValueError(
            f"found no images in {', '.join(map(str, inputs))}. A video must be named itself"
        )
    if videos:
        need_extra("video")
    predictor = Predictor(
        checkpoint,
        image_size=image_size,
        confidence=confidence,
        iou=iou,
        max_detections=max_detections,
        tile=tile,
        overlap=overlap,
        batch_size=batch_size,
        device=device,
        half=half,
    )
    folder = new_folder(out)
    report = Report(photos=photos, videos=videos)

    def save() -> None:
        write_json(folder / "predictions.json", **report.content())

    try:
        Prediction(
            predictor=predictor,
            report=report,
            folder=folder,
            pictures=pictures,
            save=save,
            warn=lambda message: say(f"agrikern: {message}", error=True),
            progress=lambda items, total, label: progress(items, total, printable(label)),
        ).run()
    finally:
        save()
        write_json(json, **report.content())
        say(f"{report} The results are in {folder}.")
    raise typer.Exit(1 if report.errors else 0)
