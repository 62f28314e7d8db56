import time
from pathlib import Path
from typing import Annotated, Any

import typer

from agrikern.cli.options import (
    Checkpoint,
    Device,
    Half,
    ImageSize,
    Out,
    Overlap,
    need_detect_extra,
)
from agrikern.cli.output import JsonPath, check_folders, progress, say, write_json
from agrikern.detect.runs import new_folder
from agrikern.models import load

SAVE_SECONDS = 60  # the most work that a killed run loses


def predict(
    checkpoint: Checkpoint,
    images: Annotated[list[Path], typer.Argument(exists=True, help="Photos, or folders of them.")],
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
        int | None, typer.Option(min=1, help="Per photo, or per tile. Default: no limit.")
    ] = None,
    pictures: Annotated[bool, typer.Option(help="Write the annotated pictures.")] = True,
    device: Device = "auto",
    half: Half = False,
    out: Out = Path("runs/predict"),
    json: JsonPath = None,
) -> None:
    """Find and count objects. Writes annotated pictures and predictions.json."""
    check_folders(json)
    need_detect_extra()
    from agrikern.detect import prediction
    from agrikern.detect.folders import gather_photos, phrases
    from agrikern.detect.inference import Finder, Thresholds, pick_device
    from agrikern.detect.photos import DataError, read_photo
    from agrikern.detect.preparation import unique_stems
    from agrikern.detect.report import Report

    paths, skipped = gather_photos(images)
    if skipped:
        say(f"Not taken as photos: {', '.join(phrases(skipped))}.")
    if not paths:
        raise ValueError(f"found no images in {', '.join(map(str, images))}")
    model = load(checkpoint).to(pick_device(device))
    thresholds = Thresholds(confidence=confidence, iou=iou, max_detections=max_detections)
    finder = Finder(model, thresholds, half=half)
    folder = new_folder(out)

    def predict_photo(path: Path, stem: str) -> dict[str, Any]:
        photo = read_photo(path)
        finder.truncated = 0
        if tile:
            boxes = prediction.find_in_tiles(
                finder, photo, tile, overlap, size=image_size or tile, batch_size=batch_size
            )
        else:
            boxes = prediction.find_whole(finder, photo, size=image_size or model.image_size)
        if finder.truncated and not max_detections:
            raise DataError(f"{path}: too crowded to count at once; use --tile, or a smaller one")
        if finder.truncated:
            say(f"agrikern: {path}: has more objects than were kept", error=True)
        picture = None
        if pictures:
            annotated = prediction.annotate(photo, boxes, model.names)
            picture = prediction.save_picture(annotated, folder, stem)
        return {
            "picture": picture,
            "width": photo.shape[2],
            "height": photo.shape[1],
            "truncated": bool(finder.truncated),
            **prediction.describe(boxes, model.names),
        }

    report = Report(paths)
    next_save = time.monotonic()
    try:
        named = zip(paths, unique_stems(paths), strict=True)
        for path, stem in progress(named, len(paths), "photos"):
            if time.monotonic() >= next_save:
                write_json(folder / "predictions.json", **report.content())
                next_save = time.monotonic() + SAVE_SECONDS
            try:
                report.results[path] = predict_photo(path, stem)
            except Exception as error:  # whatever one photo does, the others are still done
                message = str(error) if isinstance(error, DataError) else f"{path}: {error!r}"
                report.errors[path] = message
                say(f"agrikern: {message}", error=True)
    finally:
        for destination in (folder / "predictions.json", json):
            write_json(destination, **report.content())
        say(f"{report} The results are in {folder}.")
    raise typer.Exit(1 if report.errors else 0)
