"""Times ultralytics' models, frozen, beside OpenVINO and ONNX Runtime, as bench/rivals.py does.

    python -m bench.ultralytics_models [MODEL...] [--image-size H,W] [--threads N] [--json FILE]

A model is the name of one of ultralytics' YAMLs, such as yolo11s. Its weights are random.
"""

import os
from functools import partial
from typing import Annotated

import typer

from agrikern.cli.bench import ImageSize, Seconds, Threads, parse_image_size
from agrikern.cli.output import JsonPath
from bench.random_models import random_model_case
from bench.rivals import BFloat16, compare

MODELS = [f"yolo{family}{size}" for size in "ns" for family in ("v8", "11", "12", "26")]
SELECTED_FIELDS = 6  # of an end-to-end head's row: a box, its score and its class
SCORE = 4

os.environ.setdefault("YOLO_OFFLINE", "true")
os.environ.setdefault("YOLO_VERBOSE", "false")


def network(name):
    from ultralytics import YOLO

    model = YOLO(f"{name}.yaml").model
    if "26" in name:
        model.end2end = True
    return model


def comparable(rows):
    """An end-to-end head ranks its boxes, and rounding reorders near ties, but not their scores."""
    return rows[..., SCORE] if rows.shape[-1] == SELECTED_FIELDS else rows


def main(
    models: Annotated[list[str] | None, typer.Argument(help=f"Default: {' '.join(MODELS)}")] = None,
    image_size: ImageSize = "480,640",
    batch_size: int = 1,
    threads: Threads = None,
    bfloat16: BFloat16 = False,
    seconds: Seconds = 5,
    json: JsonPath = None,
):
    shape = (1, 3, *parse_image_size(image_size))
    compare(
        [random_model_case(name, partial(network, name), shape) for name in models or MODELS],
        batch_size=batch_size,
        threads=threads,
        bfloat16=bfloat16,
        seconds=seconds,
        json=json,
        comparable=comparable,
    )


if __name__ == "__main__":
    typer.run(main)
