"""Trains YOLOv5s and the four studies' detectors from scratch, on one setting.

python -m bench.learning DATA_YAML [MODEL...] [--epochs 20] [--image-size 160] [--json FILE]
"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer
import yaml

from agrikern.cli.output import JsonPath, print_table, progress, write_json
from agrikern.detect import train
from agrikern.models import create

MODELS = ("yolov5s", "yolov5s-obstacle", "yolov5s-leaf", "yolov5s-flower", "yolov7-wheat")


def main(
    data: Path,
    models: Annotated[list[str] | None, typer.Argument(help="Default: all five.")] = None,
    epochs: int = 20,
    image_size: int = 160,
    width: Annotated[float | None, typer.Option(help="In place of each width_multiple.")] = None,
    json: JsonPath = None,
) -> None:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name in models or MODELS:
            config = create(name).yaml | ({"width_multiple": width} if width else {})
            model = Path(folder, f"{name}.yaml")
            model.write_text(yaml.safe_dump(config))
            run = train(
                model,
                data,
                epochs=epochs,
                image_size=image_size,
                out=Path(folder, name),
                progress=progress,
            )
            results.append({"model": name, "best": run.best, "history": run.history})
    rows = [
        [result["model"], *(f"{result['best'][key]:.3f}" for key in ("map50", "map50_95"))]
        for result in results
    ]
    print_table(["model", "mAP@0.5", "mAP@0.5:0.95"], rows)
    write_json(json, epochs=epochs, image_size=image_size, width=width, results=results)


if __name__ == "__main__":
    typer.run(main)
