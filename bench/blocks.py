"""Times each block beside the best PyTorch, on the CPU.

    python -m bench.blocks [BLOCK...] [--batch-size N] [--seconds S] [--no-compile] [--json FILE]

Each runs at P3, P4 and P5, or at the one level where its detector has it. Beside the contenders of
`agrikern bench --compile`, it times the block as users paste it: plain, and after `accelerate`.
"""

import statistics
from dataclasses import replace
from typing import Annotated

import torch
import typer

import agrikern
from agrikern.cli.bench import Seconds
from agrikern.cli.measurements import describe_setting, print_measurements, write_measurements
from agrikern.cli.output import JsonPath, print_table, with_progress
from agrikern.parity.case import randomize
from agrikern.parity.runs import Setting
from agrikern.testing.catalog import select
from agrikern.timing.bench import Options, measure
from agrikern.timing.measurement import PYTORCH
from bench import pasted

PASTED = {
    "ghost": lambda width: pasted.Ghost(width, width),
    "cbam": pasted.ForkCBAM,
    "eca": pasted.EfficientChannel,
    "coord-att": lambda width: pasted.Coordinate(width, max(8, width // 32)),
    "criss-cross": pasted.CrissCross,
    "sac": lambda width: pasted.Switchable(width, width, stride=2, finish=True),
    "bifpn-junction": None,  # spans three layers
    "nam": pasted.NormAttention,
    "simam": lambda _: pasted.Energy(),
    "c3hb": None,
    "bot3": None,
    "sim-sppf": None,
    "evc": None,  # after an upsample
}
MODES = ("inference", "training")
BEST = (*PYTORCH, "pasted")
# What each column of the summary divides by what.
RATIOS = {
    "layer": (BEST, "accelerated_channels_last"),
    "accelerate": (BEST, "pasted_accelerated"),
    "freeze": (BEST, "frozen"),
    "NCHW layer over eager": (("eager",), "accelerated"),
}


def pasted_contenders(block):
    def contenders(work):
        if PASTED[block] is None:
            return {}
        theirs = PASTED[block](work.inputs[0].shape[1])
        randomize(theirs, torch.Generator().manual_seed(0))
        plain = replace(work, module=theirs).baseline(channels_last=True)
        swapped = agrikern.accelerate(work.setting.module(theirs))
        assert "" in agrikern.explain(swapped).accelerated
        return {
            "pasted": work.runner(plain, channels_last=True, backend="reference"),
            "pasted_accelerated": work.runner(swapped, channels_last=True),
        }

    return contenders


def summary(results, rivals, ours):
    ratios = [r.best(rivals) / r.milliseconds[ours] for r in results if ours in r.milliseconds]
    return f"{statistics.geometric_mean(ratios):.2f}× ({min(ratios):.2f})" if ratios else ""


def main(
    blocks: Annotated[list[str] | None, typer.Argument()] = None,
    batch_size: int = 4,
    seconds: Seconds = 0.5,
    compiled: Annotated[bool, typer.Option("--compile/--no-compile")] = True,
    json: JsonPath = None,
):
    if unknown := set(blocks or ()) - PASTED.keys():
        raise typer.BadParameter(f"a block is one of {', '.join(PASTED)}, got {unknown.pop()!r}")
    jobs = [
        (block, mode, case)
        for block in blocks or PASTED
        for mode in MODES
        for case in select([f"layer/{block}-p"], timed=True)
    ]
    groups = {}
    results = []
    for block, mode, case in with_progress(jobs, lambda job: f"{job[2].name}, {job[1]}"):
        results.append(
            measure(
                case,
                Setting(mode=mode),
                Options(
                    batch_size, compiled=compiled, seconds=seconds, rivals=pasted_contenders(block)
                ),
            )
        )
        groups.setdefault((block, mode), []).append(results[-1])
        write_measurements(json, results, Setting())
    print_measurements(results, describe_setting(Setting()))
    rows = [
        [*key, *(summary(group, *ratio) for ratio in RATIOS.values())]
        for key, group in groups.items()
    ]
    print_table(["block", "mode", *RATIOS], rows, left=2, title="Geometric mean (and the lowest)")
    raise typer.Exit(0 if all(result.passed for result in results) else 1)


if __name__ == "__main__":
    typer.run(main)
