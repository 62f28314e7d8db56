"""Times a Predictor from frame to boxes, without its network.

    python -m bench.frames [--seconds S] [--json FILE]

The network is replaced by fixed rows of a 640×384 input. Each object has eight rows above the
confidence, which suppression must bring down to one.
"""

import statistics
import time
from functools import partial

import numpy as np
import torch
import typer
from torch import Tensor

import agrikern
from agrikern.cli.bench import Seconds
from agrikern.cli.output import JsonPath, print_table, write_json
from agrikern.detect.networks import Outputs
from agrikern.models.letterboxing import as_input, letterbox

FRAMES = {"1080p": (1080, 1920), "4K": (2160, 3840)}
SCENES = ((1, 20), (1, 100), (80, 20))  # classes and objects
ROWS = 15_120
ROWS_PER_OBJECT = 8


class FixedRows:
    """Converts its input as a real network does."""

    stride = 32

    def __init__(self, classes: int, objects: int) -> None:
        self.rows = torch.rand(1, ROWS, 5 + classes) / 100
        boxes = torch.rand(objects, 4) * torch.tensor([640, 360, 10, 10])
        boxes[:, 2:] += 15
        boxes = boxes.repeat(ROWS_PER_OBJECT, 1)
        places = torch.randperm(ROWS)[: len(boxes)]
        self.rows[0, places, :4] = boxes + torch.rand_like(boxes)
        self.rows[0, places, 4] = 0.5 + torch.rand(len(boxes)) / 2
        self.rows[0, places, 5 + torch.randint(classes, (objects,)).repeat(ROWS_PER_OBJECT)] = 0.9

    def __call__(self, images: Tensor) -> Outputs:
        as_input(images, torch.device("cpu"))
        return Outputs(rows=self.rows, logits=[])


def milliseconds(function, frames, seconds) -> dict[str, float]:
    """The frames take turns, so that none is still in the cache."""
    times = []
    while len(times) < len(frames) or sum(times) < 1e3 * seconds:
        start = time.perf_counter()
        function(frames[len(times) % len(frames)])
        times.append(1e3 * (time.perf_counter() - start))
    return {"median_ms": statistics.median(times), "least_ms": min(times)}


def main(seconds: Seconds = 1, json: JsonPath = None) -> None:
    torch.manual_seed(0)
    draw = partial(np.random.default_rng(0).integers, 256, dtype=np.uint8)
    results = []
    for name, size in FRAMES.items():
        frames = [draw(size=(*size, 3)) for _ in range(8)]
        for classes, objects in SCENES:
            model = agrikern.models.create("yolov5n", classes)
            predictor = agrikern.Predictor(model, channel_order="bgr")
            predictor.network = FixedRows(classes, objects)
            case = f"{name}, {classes} class(es), {objects} objects"
            results.append({"case": case, **milliseconds(predictor, frames, seconds)})
    photos = [torch.from_numpy(draw(size=(3000, 4000, 3))).permute(2, 0, 1) for _ in range(4)]
    results.append({"case": "letterbox of 4000×3000", **milliseconds(letterbox, photos, seconds)})
    rows = [[r["case"], f"{r['median_ms']:.2f}", f"{r['least_ms']:.2f}"] for r in results]
    print_table(["case", "median ms", "least ms"], rows)
    write_json(json, results=results)


if __name__ == "__main__":
    typer.run(main)
