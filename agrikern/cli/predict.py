from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from agrikern.cli.options import (
    Checkpoint,
    Device,
    Half,
    ImageSize,
    MaxDetections,
    Out,
    Overlap,
    need_detect_extra,
)
from agrikern.cli.output import JsonPath, check_folders, progress, say, write_json
from agrikern.detect.runs import new_folder
from agrikern.models import load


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
    max_detections: MaxDetections = 1000,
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
    from agrikern.detect.inference import Finder, Thresholds, pick_device
    from agrikern.detect.photos import DataError, find_photos, read_photo
    from agrikern.detect.preparation import unique_stems

    paths = list(
        dict.fromkeys(
            p for place in images for p in (find_photos(place) if place.is_dir() else [place])
        )
    )
    if not paths:
        raise ValueError(f"found no images in {', '.join(map(str, images))}")
    model = load(checkpoint).to(pick_device(device))
    finder = Finder(model, Thresholds(confidence, iou, max_detections=max_detections), half)
    folder, results, failures, totals = new_folder(out), [], [], Counter[str]()
    try:
        for path, stem in progress(
            zip(paths, unique_stems(paths), strict=True), len(paths), "photos"
        ):
            try:
                photo = read_photo(path)
            except DataError as error:  # one broken file must not cost the others' results
                failures.append({"image": str(path), "error": str(error)})
                say(f"agrikern: {error}", error=True)
                continue
            if tile:
                boxes = prediction.find_in_tiles(
                    finder, photo, tile, overlap, image_size or tile, batch_size
                )
            else:
                boxes = prediction.find_whole(finder, photo, image_size or model.image_size)
            found = prediction.describe(boxes, model.names)
            if pictures:
                prediction.annotate(photo, boxes, model.names).save(
                    folder / f"{stem}.jpg", quality=90
                )
            size = {"width": photo.shape[2], "height": photo.shape[1]}
            results.append(
                {
                    "image": str(path),
                    "picture": f"{stem}.jpg" if pictures else None,
                    **size,
                    **found,
                }
            )
            totals.update(found["counts"])
    finally:
        write_json(
            json or folder / "predictions.json", counts=totals, images=results, failures=failures
        )
    counts = ", ".join(f"{count} {name}" for name, count in totals.most_common()) or "nothing"
    say(f"Found {counts} in {len(results)} images. The results are in {folder}.")
    raise typer.Exit(1 if failures else 0)
