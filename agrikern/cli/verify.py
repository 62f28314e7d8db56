from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from agrikern.cli.output import (
    Filters,
    JsonPath,
    check_folders,
    print_table,
    with_progress,
    write_json,
)
from agrikern.testing import verify as engine
from agrikern.testing.catalog import select
from agrikern.testing.junit import write_junit


def verify(
    filters: Filters = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="A CPU level, or gpu. May be repeated. Default: all here."),
    ] = None,
    json: JsonPath = None,
    junit: Annotated[
        Path | None, typer.Option(help="Write JUnit XML to this file.", dir_okay=False)
    ] = None,
) -> None:
    """Check ops, layers and models against plain PyTorch. Exits with 1 unless all checks pass."""
    check_folders(json, junit)
    available = {found.name: found for found in engine.targets()}
    if unknown := set(target or ()) - available.keys():
        raise ValueError(
            f"--target must be one of {', '.join(available)} here, got {unknown.pop()!r}"
        )
    names = list(dict.fromkeys(target or available))
    checks = engine.plan(select(filters or ()), [available[name] for name in names])
    outcomes: list[engine.Outcome] = []
    for check in with_progress(checks, lambda check: check.case.name):
        outcomes.append(engine.run(check))
        is_last = len(outcomes) == len(checks)
        if is_last or checks[len(outcomes)].case is not check.case:  # a timeout keeps what was done
            passed = is_last and all(outcome.ok for outcome in outcomes)
            write_json(json, passed=passed, complete=is_last, checks=list(map(asdict, outcomes)))

    cells: dict[str, dict[str, list[engine.Outcome]]] = {}
    for check, outcome in zip(checks, outcomes, strict=True):
        cells.setdefault(outcome.case, {}).setdefault(check.target.name, []).append(outcome)
    rows = [[case, *map(_summary, by_target.values())] for case, by_target in cells.items()]
    print_table(["case", *names], rows, title="Worst error, as a share of what is allowed")
    for outcome in outcomes:
        if not outcome.ok:
            print(f"{outcome.status.upper()} {outcome.case} [{outcome.variant}]: {outcome.detail}")
    counts = Counter(outcome.status for outcome in outcomes)
    print(
        f"{counts['passed']} passed, {counts['failed']} failed, "
        f"{counts['inconclusive']} inconclusive, {counts['skipped']} left to PyTorch"
    )

    if junit:  # which has no word for an inconclusive check
        write_junit([o if o.ok else replace(o, status="failed") for o in outcomes], junit)
    raise typer.Exit(0 if all(outcome.ok for outcome in outcomes) else 1)


def _summary(outcomes: list[engine.Outcome]) -> str:
    for status in ("failed", "inconclusive"):
        if any(outcome.status == status for outcome in outcomes):
            return status.upper()
    shares = [outcome.share for outcome in outcomes if outcome.share is not None]
    return f"ok {max(shares):4.0%}" if shares else "PyTorch"
