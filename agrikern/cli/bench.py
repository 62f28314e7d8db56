import importlib.util
import math
from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from agrikern.cli.measurements import (
    describe_setting,
    dtype_name,
    print_comparisons,
    print_measurements,
    write_measurements,
)
from agrikern.cli.output import Filters, JsonPath, check_folders, print_table, say, with_progress
from agrikern.parity.case import Case
from agrikern.parity.runs import Setting
from agrikern.runtime.machine import describe_machine
from agrikern.testing.catalog import resized, select
from agrikern.timing.bench import Options, measure
from agrikern.timing.measurement import Measurement, describe_shapes
from agrikern.timing.regression import TOLERANCE, Baseline, Comparison, measure_against

Device = StrEnum("Device", ["auto", "cpu", "cuda"])
DType = StrEnum("DType", ["float32", "float16", "bfloat16"])
Mode = StrEnum("Mode", ["both", "inference", "training"])

ImageSize = Annotated[
    str | None,
    typer.Option(metavar="SIDE|H,W", help="Of a model's input. Default: its own."),
]
Seconds = Annotated[float, typer.Option(min=0, help="Least time spent on each row.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: PyTorch's.")]


def bench(
    filters: Filters = None,
    list_cases: Annotated[
        bool, typer.Option("--list", help="Show the cases and their shapes, and time nothing.")
    ] = False,
    shape: Annotated[
        str | None,
        typer.Option(metavar="B,C,H,W", help="Of an op's or a layer's input, such as 2,48,30,50."),
    ] = None,
    image_size: ImageSize = None,
    mode: Mode = Mode.both,
    device: Annotated[
        Device, typer.Option(help="auto takes the GPU if there is one.")
    ] = Device.auto,
    dtype: Annotated[
        DType | None, typer.Option(help="Default: float32 on a CPU, float16 on a GPU.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: each case's own.")] = None,
    threads: Threads = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Time torch.compile too. Slow.")
    ] = False,
    seconds: Seconds = 1.0,
    json: JsonPath = None,
    baseline: Annotated[
        Path | None,
        typer.Option(
            help="An earlier run's --json. Exits with 1 if a ratio to PyTorch has fallen since.",
            dir_okay=False,
        ),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The slowdown that --baseline allows on top of the noise.")
    ] = TOLERANCE,
    chart: Annotated[
        Path | None, typer.Option(help="Draw the speed-ups in this image.", dir_okay=False)
    ] = None,
) -> None:
    """Time ops, layers and models beside PyTorch. Only a case that passes parity is timed."""
    check_folders(json, chart)
    if chart and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--chart needs matplotlib: pip install matplotlib")
    for option, value in {"--seconds": seconds, "--tolerance": tolerance}.items():
        if not math.isfinite(value):
            raise ValueError(f"{option} must be a finite number, got {value}")
    if json and baseline and json.resolve() == baseline.resolve():
        raise ValueError("--json would overwrite the baseline: give it another file")
    if shape and not filters:
        raise ValueError("--shape needs the name of an op or a layer, such as layer/cbam")
    if shape and batch_size:
        raise ValueError("--shape holds the batch size, so leave --batch-size out")
    if threads:
        torch.set_num_threads(threads)
    setting = _setting(device, dtype)
    cases = resized(
        select(filters or (), timed=True),
        shape=None if shape is None else _sizes("--shape", shape, (4,), "2,48,30,50"),
        image_size=parse_image_size(image_size),
    )
    if list_cases:
        _print_cases(cases, batch_size)
        return
    jobs = [
        (case, Setting(setting.device, setting.dtype, name))
        for case in cases
        for name in ("inference", "training")
        if mode in (Mode.both, name) and (case.trainable or name == "inference")
    ]
    if not jobs:
        raise ValueError("none of these cases has a backward pass: use --mode inference")
    earlier = _earlier_rows(baseline, jobs, batch_size) if baseline else {}

    options = Options(batch_size=batch_size, compiled=compiled, seconds=seconds)
    results: list[Measurement] = []
    comparisons: list[Comparison | None] = []
    for job in with_progress(jobs, lambda job: f"{job[0].name}, {job[1].mode}"):
        run = partial(measure, *job, options)
        old = earlier.get(job)
        result, comparison = measure_against(old, run, tolerance) if old else (run(), None)
        results.append(result)
        comparisons.append(comparison)
        more = {"comparisons": [x and asdict(x) for x in comparisons]} if baseline else {}
        write_measurements(json, results, setting, **more)

    print_measurements(results, describe_setting(setting))
    if baseline:
        print_comparisons(list(zip(results, comparisons, strict=True)))
    if chart:
        from agrikern.timing.chart import draw_chart

        draw_chart(results, describe_setting(setting), chart)
    is_slower = any(comparison and comparison.is_slower for comparison in comparisons)
    raise typer.Exit(0 if all(result.passed for result in results) and not is_slower else 1)


def _setting(device: Device, dtype: DType | None) -> Setting:
    if device is Device.cuda and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU that PyTorch can use, and there is none")
    on_gpu = device is not Device.cpu and torch.cuda.is_available()
    where = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    return Setting(where, getattr(torch, dtype or ("float16" if on_gpu else "float32")))


def _sizes(option: str, text: str, counts: Sequence[int], example: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) not in counts or not all(part.isdecimal() and int(part) for part in parts):
        raise ValueError(f"{option} must be positive integers such as {example}, got {text!r}")
    return tuple(map(int, parts))


def parse_image_size(text: str | None) -> tuple[int, int] | None:
    """The height and the width."""
    if text is None:
        return None
    sizes = _sizes("--image-size", text, counts=(1, 2), example="320 or 480,640")
    return sizes[0], sizes[-1]


def _print_cases(cases: Sequence[Case], batch_size: int | None) -> None:
    rows = [
        [
            case.name,
            describe_shapes(case.input_shapes(batch_size)),
            "inference, training" if case.trainable else "inference",
        ]
        for case in cases
    ]
    print_table(["case", "shape", "modes"], rows, left=3)


def _earlier_rows(
    path: Path, jobs: Sequence[tuple[Case, Setting]], batch_size: int | None
) -> dict[tuple[Case, Setting], Measurement]:
    """The baseline's row for each job that it has. Fails before the work if there is none."""
    _, setting = jobs[0]
    baseline = Baseline.read(path, setting.device.type, dtype_name(setting))
    rows = {
        (case, setting): row
        for case, setting in jobs
        if (row := baseline.find(case.name, setting.mode, case.input_shapes(batch_size)))
    }
    if not rows:
        raise ValueError(
            f"{path} has no timed row with the case, mode and shape of any in this run. "
            "Give both runs the same filters and sizes"
        )
    machine = describe_machine()
    for key in ("cpu", "cpu kernels", "threads", "gpu", "torch"):
        if (then := baseline.machine.get(key)) != machine[key]:
            say(f"Ratios may differ, since {key} was {then} and is {machine[key]}.", error=True)
    return rows
