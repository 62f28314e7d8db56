import importlib.util
from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer

from agrikern.cli.output import (
    Filters,
    JsonPath,
    check_folders,
    print_table,
    with_progress,
    write_json,
)
from agrikern.parity.rule import Setting
from agrikern.runtime.machine import describe_machine
from agrikern.testing.catalog import select
from agrikern.timing.bench import Measurement, Options, measure

Device = StrEnum("Device", ["auto", "cpu", "cuda"])
DType = StrEnum("DType", ["float32", "float16", "bfloat16"])
Mode = StrEnum("Mode", ["both", "inference", "training"])

HEADERS = {
    "channels_last": "channels\nlast",
    "accelerated_channels_last": "accelerated\nchannels last",
}


def bench(
    filters: Filters = None,
    mode: Mode = Mode.both,
    device: Annotated[
        Device, typer.Option(help="auto takes the GPU if there is one.")
    ] = Device.auto,
    dtype: Annotated[
        DType | None, typer.Option(help="Default: float32 on a CPU, float16 on a GPU.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: each case's own.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: PyTorch's.")] = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Time torch.compile too. Slow.")
    ] = False,
    seconds: Annotated[float, typer.Option(min=0, help="Least time spent on each row.")] = 1.0,
    json: JsonPath = None,
    chart: Annotated[
        Path | None, typer.Option(help="Draw the speed-ups in this image.", dir_okay=False)
    ] = None,
) -> None:
    """Time ops, layers and models beside PyTorch. Only a case that passes parity is timed."""
    check_folders(json, chart)
    if chart and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--chart needs matplotlib: pip install matplotlib")
    if device is Device.cuda and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU that PyTorch can use, and there is none")
    if threads:
        torch.set_num_threads(threads)
    on_gpu = device is not Device.cpu and torch.cuda.is_available()
    where = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    precision = dtype or (DType.float16 if on_gpu else DType.float32)
    jobs = [
        (case, Setting(where, getattr(torch, precision), name))
        for case in select(filters or (), timed=True)
        for name in ("inference", "training")
        if mode in (Mode.both, name) and (case.trainable or name == "inference")
    ]

    options, results = Options(batch_size, compiled, seconds), []
    for case, setting in with_progress(jobs, lambda job: f"{job[0].name}, {job[1].mode}"):
        results.append(measure(case, setting, options))
        write_json(json, device=where.type, dtype=precision, results=list(map(asdict, results)))

    machine = describe_machine()
    hardware = machine["gpu"] if on_gpu else f"{machine['cpu']}, {machine['threads']} threads"
    title = f"{hardware}, {precision}"
    print_measurements(results, title)
    if chart:
        from agrikern.timing.chart import draw_chart

        draw_chart(results, title, chart)
    raise typer.Exit(0 if all(result.passed for result in results) else 1)


def print_measurements(results: Sequence[Measurement], title: str) -> None:
    names = list(dict.fromkeys(name for result in results for name in result.milliseconds))

    def row(result: Measurement) -> list[str]:
        label = [result.case, result.mode, str(result.batch_size)]
        if not result.passed:
            return [*label, "NOT PASSED"]
        times = [result.milliseconds.get(name) for name in names] + [result.floor_milliseconds]
        cells = [
            "" if time is None else f"{time:.3g}" if time < 100 else f"{time:.0f}" for time in times
        ]
        memory = "{eager:.0f} / {ours:.0f}".format_map(result.peak_megabytes)
        return [*label, "ok", *cells, f"{result.speedup:.2f}×", memory]

    headers = ["case", "mode", "batch", "parity", *(HEADERS.get(name, name) for name in names)]
    headers += ["floor", "over best\nPyTorch", "peak MB\neager / ours"]
    print_table(headers, list(map(row, results)), left=2, title=f"Milliseconds on {title}")
    for result in results:
        if not result.passed:
            print(f"NOT PASSED {result.case}, {result.mode}: {result.parity}")
        elif result.case.startswith("model/"):
            print(f"Parity of {result.case}, {result.mode}, at its worst: {result.parity}")
