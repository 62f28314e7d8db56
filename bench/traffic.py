"""Counts a GPU's launches and the bytes of maps that they move, beside eager's. It needs no card.

python -m bench.traffic [FILTER...] [--json FILE]
"""

import typer

import agrikern
from agrikern.cli.output import Filters, JsonPath, print_table, write_json
from agrikern.parity.runs import Setting
from agrikern.testing.catalog import is_model, select
from agrikern.timing.contenders import Workload
from bench.dry_run import META, dry_run


def count(work, module, channels_last, backend="auto"):
    """The launches of a warm call, and the megabytes of maps that they move."""
    run = work.runner(module, channels_last, backend)
    with dry_run():
        run()
    with dry_run(module) as launches:
        run()
    return {"launches": len(launches), "MB": round(sum(x.bytes for x in launches) / 1e6, 1)}


def traffic(case, mode, sides=("eager", "ours")):
    """In fp32 at batch 1. Eager has BN folded; ours is frozen at inference, and channels-last."""
    work = Workload(*case.build(1), Setting(META, mode=mode), is_model(case))

    def counts(side):
        if side == "eager":
            return count(
                work, work.baseline(channels_last=False), channels_last=False, backend="reference"
            )
        module = work.setting.module(work.module)
        return count(
            work, agrikern.freeze(module) if mode == "inference" else module, channels_last=True
        )

    return {f"{side} {unit}": x for side in sides for unit, x in counts(side).items()}


def main(filters: Filters = None, json: JsonPath = None):
    results = [
        {"case": case.name, "mode": mode, **traffic(case, mode)}
        for case in select(
            filters or ("layer/*p4", "layer/*sppf", "layer/bot3", "model/"), timed=True
        )
        for mode in ("inference", "training")
    ]
    print_table(list(results[0]), [list(map(str, row.values())) for row in results], left=2)
    write_json(json, results=results)


if __name__ == "__main__":
    typer.run(main)
