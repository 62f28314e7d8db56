"""Compares a run with an earlier one, by the ratios to PyTorch within each.

A busy or a slower machine slows PyTorch too, so such ratios hold where milliseconds do not.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from agrikern.timing.measurement import OURS, PYTORCH, Measurement

TOLERANCE = 0.15  # for what differs between two processes and shows in neither one's spread
STANDARD_ERRORS = 2
MEDIAN_ERROR = 0.93  # a median's standard error, in interquartile ranges over √samples
ATTEMPTS = 3


@dataclass(frozen=True)
class Comparison:
    """Of one of our contenders. Its speed-ups are over the fastest PyTorch that both runs have."""

    contender: str
    old_speedup: float
    new_speedup: float
    allowed: float  # the largest slowdown that tolerance and noise explain

    @property
    def slowdown(self) -> float:
        return self.old_speedup / self.new_speedup

    @property
    def is_slower(self) -> bool:
        return self.slowdown > self.allowed


def _variance(result: Measurement, name: str) -> float:
    """Of the logarithm of a contender's median."""
    return (MEDIAN_ERROR * result.spread[name]) ** 2 / result.rounds


def compare(old: Measurement, new: Measurement, tolerance: float = TOLERANCE) -> Comparison:
    """The contender that is nearest to its limit, or furthest past it."""
    shared = old.milliseconds.keys() & new.milliseconds.keys()
    rivals = shared.intersection(PYTORCH)

    def of(name: str) -> Comparison:
        variance = sum(_variance(run, x) for run in (old, new) for x in (name, run.fastest(rivals)))
        return Comparison(
            contender=name,
            old_speedup=old.best(rivals) / old.milliseconds[name],
            new_speedup=new.best(rivals) / new.milliseconds[name],
            allowed=(1 + tolerance) * (1 + STANDARD_ERRORS * math.sqrt(variance)),
        )

    comparisons = [of(name) for name in OURS if name in shared]
    return max(comparisons, key=lambda comparison: comparison.slowdown / comparison.allowed)


def measure_against(
    old: Measurement, measure: Callable[[], Measurement], tolerance: float = TOLERANCE
) -> tuple[Measurement, Comparison | None]:
    """Only a slowdown that shows in every attempt stands. A row that fails parity has none."""
    for _ in range(ATTEMPTS):
        new = measure()
        if not new.passed:
            return new, None
        comparison = compare(old, new, tolerance)
        if not comparison.is_slower:
            break
    return new, comparison


@dataclass(frozen=True)
class Baseline:
    """What `agrikern bench --json` wrote."""

    machine: dict[str, str]
    results: Sequence[Measurement]

    def find(self, case: str, mode: str, shapes: list[list[int]]) -> Measurement | None:
        rows = (x for x in self.results if (x.case, x.mode, x.shapes) == (case, mode, shapes))
        return next(rows, None)

    @classmethod
    def read(cls, path: Path, device: str, dtype: str) -> "Baseline":
        """Raises ValueError unless the file can judge a run on this device and dtype."""
        fix = "Record it again with agrikern bench --json"
        try:
            content = json.loads(path.read_bytes())
            machine = dict(content["machine"])
            recorded = content["device"], content["dtype"]
            rows = [row for row in content["results"] if row["passed"]]
            is_older = any("spread" not in row and "milliseconds" in row for row in rows)
            results = [] if is_older else list(map(_timed_row, rows))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a baseline: {reason}. {fix}") from None
        if is_older:
            raise ValueError(
                f"{path} is from agrikern 0.2.0 or earlier, which kept no shapes or spreads. {fix}"
            )
        if recorded != (device, dtype):
            raise ValueError(
                "{} was timed on {} in {}, ".format(path, *recorded)
                + f"and this run is on {device} in {dtype}"
            )
        return cls(machine, results)


def _timed_row(row: dict[str, Any]) -> Measurement:
    result = Measurement(**{field.name: row[field.name] for field in fields(Measurement)})
    times = dict(result.milliseconds)
    if not ({"eager", "accelerated"} <= times.keys() == dict(result.spread).keys()):
        raise ValueError(f"{result.case} lacks some times or spreads")
    if not all(0 < x < math.inf for x in (*times.values(), result.rounds)):
        raise ValueError(f"{result.case} has a time or a count that is no positive number")
    if not all(0 <= x < math.inf for x in result.spread.values()):
        raise ValueError(f"{result.case} has a spread that is negative or no number")
    return result
