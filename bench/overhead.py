"""Times the host's work for one call of a block, on maps so small that little else is left.

    python -m bench.overhead [--json FILE]

The GPU column runs the GPU path on CPU tensors, with our kernels' launches left out. PyTorch's own
ops run on the CPU in every column.
"""

from functools import partial
from unittest.mock import patch

import torch
import triton
import typer

from agrikern import layers
from agrikern.cli.output import JsonPath, print_table, write_json
from agrikern.parity import first_use
from agrikern.parity.rule import Setting
from agrikern.runtime import backend, cuda_launch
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


def microseconds(block, mode):
    work = Workload(block, [torch.randn(1, 16, 4, 4)], Setting(mode=mode), is_model=False)
    runs = {
        name: work.runner(work.setting.module(block), True, side)
        for name, side in (("eager", "reference"), ("CPU", "cpu"), ("GPU", "gpu"))
    }
    with (
        patch.object(triton.JITFunction, "__getitem__", lambda *_: lambda *_, **__: None),
        patch.object(cuda_launch, "submit", lambda *_: None),
        patch.object(first_use, "passed", lambda *_: True),
        patch.object(backend, "gpu_kernels_take_cpu_tensors", True),
    ):
        return {
            name: round(1e6 * t)
            for name, t in clock.medians(runs, torch.device("cpu"), 0.3).items()
        }


def main(json: JsonPath = None):
    torch.set_num_threads(1)
    results = [
        {"block": name, "mode": mode, **microseconds(make(), mode)}
        for name, make in BLOCKS.items()
        for mode in ("inference", "training")
    ]
    print_table(
        list(results[0]), [list(map(str, row.values())) for row in results], left=2, title="µs"
    )
    write_json(json, results=results)


if __name__ == "__main__":
    typer.run(main)
