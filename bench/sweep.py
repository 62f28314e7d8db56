"""Times detectors at sizes, batches and thread counts that nothing was tuned on.

    python -m bench.sweep [MODEL...] [--seconds S] [--json FILE]

It also times `freeze` and the first call.
"""

import time
from functools import partial
from typing import Annotated

import torch
import typer

import agrikern
from agrikern.cli.bench import Seconds
from agrikern.cli.measurements import print_measurements, write_measurements
from agrikern.cli.output import JsonPath, with_progress
from agrikern.parity.case import Case
from agrikern.parity.rule import Setting
from agrikern.timing.bench import Options, measure

# The model, the input's shape, the mode, and the threads if not all.
POINTS = [
    ("yolov5n", (1, 3, 320, 320), "inference", None),
    ("yolov5n", (32, 3, 320, 320), "inference", None),
    ("yolov5n", (1, 3, 1280, 1280), "inference", None),
    ("yolov5s", (4, 3, 384, 672), "inference", None),
    ("yolov5s", (1, 3, 320, 320), "inference", 1),
    ("yolov5l", (1, 3, 384, 672), "inference", None),
    ("yolov5s-obstacle", (1, 3, 320, 320), "inference", None),
    ("yolov5s-obstacle", (1, 3, 1024, 1024), "inference", None),
    ("yolov5n", (1, 3, 320, 320), "training", None),
    ("yolov5n", (2, 3, 256, 256), "training", None),
    ("yolov5n", (16, 3, 320, 320), "training", None),
    ("yolov5n", (2, 3, 384, 672), "training", 1),
]


def first_call_milliseconds():
    model = agrikern.models.create("yolov5s").eval()
    x = torch.rand(1, 3, 640, 640)
    marks = [time.perf_counter()]
    frozen = agrikern.freeze(model)
    for _ in range(2):
        marks.append(time.perf_counter())
        frozen(x)
    steps = zip(
        ("freeze", "first call", "second call"),
        marks,
        [*marks[1:], time.perf_counter()],
        strict=True,
    )
    return {name: 1e3 * (end - start) for name, start, end in steps}


def main(
    models: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    seconds: Seconds = 1,
    json: JsonPath = None,
):
    if unknown := set(models or ()) - {name for name, *_ in POINTS}:
        raise typer.BadParameter(f"the sweep has no model {unknown.pop()!r}")
    points = [point for point in POINTS if not models or point[0] in models]
    first = first_call_milliseconds()
    everything = torch.get_num_threads()
    results = []
    for name, shape, mode, threads in with_progress(points, str):
        torch.set_num_threads(threads or everything)
        label = f"model/{name} {shape[2]}×{shape[3]}" + " on one thread" * bool(threads)
        case = Case(label, partial(agrikern.models.create, name), [shape])
        results.append(measure(case, Setting(mode=mode), Options(seconds=seconds)))
    torch.set_num_threads(everything)
    print_measurements(results, "float32")
    print(first)
    write_measurements(json, results, Setting(), first_call_milliseconds=first)


if __name__ == "__main__":
    typer.run(main)
