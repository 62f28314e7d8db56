"""Times the host's work for one call of a block, on maps so small that little else is left.

    python -m bench.overhead [BLOCK...] [--seconds S] [--json FILE]

The GPU columns are calls that are not replayed, run on CPU tensors. By default such a call leaves
small maps to PyTorch. "GPU kernels" is the path of large maps, with each of our launches counted at
its cost. PyTorch's own ops run on the CPU in every column. At inference every side has BN folded.
"""

import time
from functools import partial
from typing import Annotated
from unittest.mock import patch

import torch
import triton
import typer

import agrikern
from agrikern import layers
from agrikern.cli.bench import Seconds
from agrikern.cli.output import JsonPath, print_table, write_json
from agrikern.parity import first_use
from agrikern.parity.rule import Setting
from agrikern.program.plan import Context
from agrikern.runtime import backend, cuda_launch
from agrikern.swap import region
from agrikern.timing import clock
from agrikern.timing.contenders import Workload

BLOCKS = {
    "Conv": partial(layers.Conv, 16, 16),
    "C3": partial(layers.C3, 16, 16),
    "GhostConv": partial(layers.GhostConv, 16, 16),
    "CBAM": partial(layers.CBAM, 16),
    "criss-cross": partial(layers.CrissCrossAttention, 16),
    "SAC": partial(layers.SAConv2d, 16, 16, 3),
}


LAUNCH_SECONDS = 9e-6  # of a compiled Triton handle, on the Xeon beside an H100


def launch(*_, **__):
    end = time.perf_counter() + LAUNCH_SECONDS
    while time.perf_counter() < end:
        pass


def microseconds(block, mode, seconds):
    work = Workload(block, [torch.randn(1, 16, 4, 4)], Setting(mode=mode), is_model=False)

    def ours(backend):
        module = agrikern.accelerate(work.baseline(channels_last=True))
        return work.runner(module, channels_last=True, backend=backend)

    runs = {
        "eager": work.runner(
            work.baseline(channels_last=True), channels_last=True, backend="reference"
        ),
        "CPU": ours("auto"),
        "GPU": ours("cpu"),
        "GPU kernels": ours("gpu"),
    }

    def context(settings, _, joins_calls):
        """The "cpu" back end only marks the column that stands for a GPU's default."""
        is_host_bound = settings[0] == "cpu"
        return Context(settings, is_host_bound, joins_calls and not is_host_bound)

    with (
        patch.object(region, "Context", context),
        patch.object(triton.JITFunction, "__getitem__", lambda *_: launch),
        patch.object(cuda_launch, "submit", launch),
        patch.object(first_use, "passed", lambda *_: True),
        patch.object(backend, "gpu_kernels_take_cpu_tensors", True),
    ):
        times = clock.medians(runs, torch.device("cpu"), seconds)
    return {name: round(1e6 * median) for name, median in times.items()}


def main(
    blocks: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    seconds: Seconds = 0.3,
    json: JsonPath = None,
):
    if unknown := set(blocks or ()) - BLOCKS.keys():
        raise typer.BadParameter(f"a block is one of {', '.join(BLOCKS)}, got {unknown.pop()!r}")
    torch.set_num_threads(1)
    results = [
        {"block": name, "mode": mode, **microseconds(BLOCKS[name](), mode, seconds)}
        for name in blocks or BLOCKS
        for mode in ("inference", "training")
    ]
    print_table(
        list(results[0]), [list(map(str, row.values())) for row in results], left=2, title="µs"
    )
    write_json(json, results=results)


if __name__ == "__main__":
    typer.run(main)
