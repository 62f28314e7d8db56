"""Times whole detectors on a GPU beside the best PyTorch, with CUDA graphs on both sides.

    python -m bench.detectors [ROW...] [--seconds S] [--json FILE]

A row is MODEL:MODE:BATCH, such as yolov5s:training:16. Our models replay their own graphs. PyTorch
gets a captured graph in each layout, and `torch.compile` with its graphs and, at inference, its
freezing.
"""

from typing import Annotated

import torch
import typer

from agrikern.cli.bench import ImageSize, Seconds, parse_image_size
from agrikern.cli.measurements import describe_setting, print_measurements, write_measurements
from agrikern.cli.output import JsonPath
from agrikern.parity.runs import Setting
from agrikern.testing.catalog import model_case, resized
from agrikern.timing.bench import Options, measure
from agrikern.timing.contenders import Workload

ROWS = [
    *(f"{model}:training:16" for model in ("yolov5s", "yolov5s-obstacle")),
    *(
        f"{model}:inference:{batch}"
        for model in ("yolov5s", "yolov5s-obstacle", "yolov7")
        for batch in (1, 32)
    ),
]


def fill_caches(work, with_compile):
    for run in work.contenders(with_compile).values():
        for _ in range(work.setting.calls):
            run()


def main(
    rows: Annotated[list[str] | None, typer.Argument(help="Default: the headline ones.")] = None,
    device: str = "cuda",
    image_size: ImageSize = None,
    seconds: Seconds = 2,
    with_compile: Annotated[bool, typer.Option("--compile/--no-compile")] = True,
    prepare: Annotated[
        bool, typer.Option(help="Only fill the compilers' caches, which rows may do side by side.")
    ] = False,
    list_rows: Annotated[bool, typer.Option("--list", help="Print the default rows.")] = False,
    json: JsonPath = None,
):
    if list_rows:
        print(*ROWS, sep="\n")
        return
    torch.backends.cudnn.benchmark = True
    dtype = torch.float32 if device == "cpu" else torch.float16
    results = []
    for row in rows or ROWS:
        model, mode, batch = row.split(":")
        (case,) = resized([model_case(model, timed=True)], image_size=parse_image_size(image_size))
        setting = Setting(torch.device(device), dtype, mode)
        if prepare:
            fill_caches(Workload(*case.build(int(batch)), setting, is_model=True), with_compile)
            continue
        options = Options(batch_size=int(batch), compiled=with_compile, seconds=seconds)
        results.append(measure(case, setting, options))
        print_measurements(results[-1:], describe_setting(setting))  # a timeout keeps what was done
        write_measurements(json, results, setting)
    if len(results) > 1:
        print_measurements(results, describe_setting(setting))
    raise typer.Exit(0 if all(result.passed for result in results) else 1)


if __name__ == "__main__":
    typer.run(main)
