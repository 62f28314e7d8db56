"""Times detectors at sizes, batches and thread counts that nothing was tuned on.

    python -m bench.sweep [--json FILE]

It also times `freeze` and the first call.
"""

import time
from dataclasses import asdict
from functools import partial

import torch
import typer

import agrikern
from agrikern.cli.bench import print_measurements
from agrikern.cli.output import JsonPath, with_progress, write_json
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
    ("yolov5n", (16, 3, 320, 320), "training", None),
    ("yolov5n", (2, 3, 384, 672), "training", 1),
]


def first_call_milliseconds():
    model, x = agrikern.models.create("yolov5s").eval(), torch.rand(1, 3, 640, 640)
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


def main(json: JsonPath = None):
    first, results, everything = first_call_milliseconds(), [], torch.get_num_threads()
    for name, shape, mode, threads in with_progress(POINTS, str):
        torch.set_num_threads(threads or everything)
        label = f"model/{name} {shape[2]}×{shape[3]}" + " on one thread" * bool(threads)
        case = Case(label, partial(agrikern.models.create, name), [shape])
        results.append(measure(case, Setting(mode=mode), Options(seconds=1)))
    torch.set_num_threads(everything)
    print_measurements(results, "float32")
    print(first)
    write_json(json, first_call_milliseconds=first, results=list(map(asdict, results)))


if __name__ == "__main__":
    typer.run(main)
