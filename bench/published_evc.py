"""EVC's encoding beside its published form: a training pass, and yolov7-wheat's peak memory.

python -m bench.published_evc [--seconds S] [--json FILE]
"""

import copy

import torch
import typer

import agrikern
from agrikern.cli.bench import Seconds
from agrikern.cli.output import JsonPath, write_json
from agrikern.parity.rule import Setting
from agrikern.timing import clock
from agrikern.timing.contenders import Workload
from bench.pasted import Codebook

CPU = torch.device("cpu")


def encoding_milliseconds(seconds):
    published = Codebook(256)
    x = torch.randn(4, 256, 40, 40)
    work = Workload(published, [x], Setting(), is_model=False)
    runs = {
        "published": work.runner(published, False, "reference"),
        "published, compiled": work.runner(torch.compile(published), False, "reference"),
        "two matmuls, compiled": work.runner(
            torch.compile(agrikern.restore(agrikern.layers.Encoding(256))), True, "reference"
        ),
        "ours": work.runner(agrikern.accelerate(copy.deepcopy(published)), False),
    }
    return {name: 1e3 * time for name, time in clock.medians(runs, CPU, seconds).items()}


def wheat_megabytes():
    ours = agrikern.models.create("yolov7-wheat")
    published = copy.deepcopy(ours)
    center = next(m for m in published.modules() if isinstance(m, agrikern.layers.EVCBlock))
    center.lvc.LVC[3] = Codebook(256)
    agrikern.restore(center)
    work = Workload(ours, [torch.rand(2, 3, 640, 640)], Setting(), is_model=True)
    runs = {
        "published, eager": work.runner(
            agrikern.restore(copy.deepcopy(published)), False, "reference"
        ),
        "published EVC, the rest fused": work.runner(published, False),
        "ours": work.runner(ours, False),
    }
    for run in runs.values():
        run()  # the first call plans
    return {name: clock.peak_bytes(run, CPU) / 1e6 for name, run in runs.items()}


def main(seconds: Seconds = 1, json: JsonPath = None):
    results = {"encoding ms": encoding_milliseconds(seconds), "yolov7-wheat MB": wheat_megabytes()}
    print(results)
    write_json(json, **results)


if __name__ == "__main__":
    typer.run(main)
