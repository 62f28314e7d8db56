"""Times whole detectors on a GPU beside the best PyTorch, with CUDA graphs on both sides.

    python -m bench.detectors [ROW...] [--json FILE]

A row is MODEL:MODE:BATCH, such as yolov5s:training:16. Our models replay their own graphs. PyTorch
gets channels-last in a captured graph, and `torch.compile` with its graphs and, at inference, its
freezing. `max_autotune` is left out, since it compiles for over five minutes a model.
"""

from dataclasses import asdict
from typing import Annotated

import torch
import typer

from agrikern.cli.output import JsonPath, print_table, write_json
from agrikern.parity.rule import Setting
from agrikern.swap import freeze
from agrikern.testing.catalog import select
from agrikern.timing.bench import Options, measure
from agrikern.timing.contenders import OURS, PYTORCH, Workload

ROWS = [
    *(f"{model}:training:16" for model in ("yolov5s", "yolov5s-obstacle")),
    *(
        f"{model}:inference:{batch}"
        for model in ("yolov5s", "yolov5s-obstacle", "yolov7")
        for batch in (1, 32)
    ),
]
RIVALS = (*PYTORCH, "channels_last_graph")
WARM_UP_CALLS = 4  # both we and torch.compile record at the third


def warmed_up(run):
    for _ in range(WARM_UP_CALLS):
        run()
    return run


def in_a_graph(run):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        warmed_up(run)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        run()

    def replay(keeps_the_weights_alive=run):
        graph.replay()

    return replay


def without_old_gradients(module, run):
    """Each step starts as after `zero_grad`, so no rival pays for adding to the last one's."""
    parameters = list(module.parameters()) if module.training else []

    def step():
        for parameter in parameters:
            parameter.grad = None
        run()

    return step


def contenders(work, with_compile):
    """They take the place of `measure`'s own of the same names."""

    def runner(module, channels_last, backend):
        return without_old_gradients(module, work.runner(module, channels_last, backend))

    on_gpu = work.setting.device.type == "cuda"
    runs = {
        "eager": runner(work.baseline(False), False, "reference"),
        "channels_last": runner(work.baseline(True), True, "reference"),
        "accelerated": runner(work.setting.module(work.module), False, "auto"),
    }
    if work.setting.mode == "inference":
        runs["frozen"] = runner(freeze(work.setting.module(work.module)), False, "auto")
    if on_gpu:
        runs["channels_last_graph"] = in_a_graph(runner(work.baseline(True), True, "reference"))
    if with_compile:
        torch.compiler.reset()
        options = {"freezing": work.setting.mode == "inference", "triton.cudagraphs": on_gpu}
        compiled = torch.compile(work.baseline(True), dynamic=False, options=options)
        step = runner(compiled, True, "reference")

        def compiled_step():
            torch.compiler.cudagraph_mark_step_begin()
            step()

        runs["compiled"] = compiled_step
    return {name: warmed_up(run) for name, run in runs.items()}


def print_results(results):
    names = [*RIVALS, *OURS]
    names = [name for name in names if any(name in result.milliseconds for result in results)]
    rows = []
    for result in results:
        times = result.milliseconds
        cells = [f"{times[name]:.2f}" if name in times else "" for name in names]
        ratio = f"{result.best(RIVALS) / result.best(OURS):.2f}" if times else "FAILED"
        rows.append([result.case, result.mode, str(result.batch_size), *cells, ratio])
    print_table(["case", "mode", "batch", *names, "best PyTorch / ours"], rows, left=2)
    for result in results:
        if not result.passed:
            print(f"FAILED {result.case}, {result.mode}: {result.parity}")


def main(
    rows: Annotated[list[str] | None, typer.Argument(help="Default: the headline ones.")] = None,
    device: str = "cuda",
    seconds: Annotated[float, typer.Option(help="Least time spent on each row.")] = 2,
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
    dtype = "float32" if device == "cpu" else "float16"
    results = []
    for row in rows or ROWS:
        model, mode, batch = row.split(":")
        (case,) = select([f"model/{model}-640$"], timed=True)
        setting = Setting(torch.device(device), getattr(torch, dtype), mode)
        if prepare:
            contenders(Workload(*case.build(int(batch)), setting, is_model=True), with_compile)
            continue
        options = Options(
            int(batch), seconds=seconds, rivals=lambda work: contenders(work, with_compile)
        )
        results.append(measure(case, setting, options))
        print_results(results[-1:])  # a timeout keeps what was done
        write_json(json, device=device, dtype=dtype, results=list(map(asdict, results)))
    if len(results) > 1:
        print_results(results)
    raise typer.Exit(0 if all(result.passed for result in results) else 1)


if __name__ == "__main__":
    typer.run(main)
