"""Prints and writes the rows of a benchmark."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agrikern.cli.output import print_table, say, write_json
from agrikern.parity.runs import Setting
from agrikern.runtime.machine import describe_machine
from agrikern.timing.measurement import OURS, PYTORCH, Measurement, describe_shapes
from agrikern.timing.regression import Comparison

NOISY = 2  # an allowed slowdown that would hide most real ones


def dtype_name(setting: Setting) -> str:
    return str(setting.dtype).removeprefix("torch.")


def describe_setting(setting: Setting) -> str:
    machine = describe_machine()
    on_gpu = setting.device.type == "cuda"
    hardware = machine["gpu"] if on_gpu else f"{machine['cpu']}, {machine['threads']} thread(s)"
    return f"{hardware}, {dtype_name(setting)}"


def write_measurements(
    path: Path | None, results: Sequence[Measurement], setting: Setting, **more: Any
) -> None:
    rows = list(map(asdict, results))
    write_json(path, device=setting.device.type, dtype=dtype_name(setting), **more, results=rows)


def _label(result: Measurement) -> list[str]:
    return [result.case, result.mode, describe_shapes(result.shapes)]


def _time(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:.3g}" if milliseconds < 100 else f"{milliseconds:.0f}"


def _header(contender: str) -> str:
    return contender.replace("channels_last", "channels last").replace("_", "\n")


def print_measurements(results: Sequence[Measurement], title: str) -> None:
    names = list(dict.fromkeys(name for result in results for name in result.milliseconds))

    def row(result: Measurement) -> list[str]:
        if not result.passed:
            return [*_label(result), "NOT PASSED"]
        spread = max(result.spread[result.fastest(side)] for side in (PYTORCH, OURS))
        return [
            *_label(result),
            "ok",
            *(_time(result.milliseconds.get(name)) for name in names),
            f"{spread:.0%}",
            f"{result.speedup:.2f}×",
            _time(result.floor_milliseconds),
            result.rate,
            "{eager:.0f} / {ours:.0f}".format_map(result.peak_megabytes),
        ]

    headers = ["case", "mode", "shape", "parity", *map(_header, names), "spread"]
    headers += ["over best\nPyTorch", "floor", "our rate", "peak MB\neager / ours"]
    print_table(headers, list(map(row, results)), left=3, title=f"Milliseconds on {title}")
    for result in results:
        if not result.passed:
            say(f"NOT PASSED {result.case}, {result.mode}: {result.parity}")
        elif result.case.startswith("model/"):
            say(f"Parity of {result.case}, {result.mode}, at its worst: {result.parity}")


def print_comparisons(rows: Sequence[tuple[Measurement, Comparison | None]]) -> None:
    def cells(result: Measurement, comparison: Comparison | None) -> list[str]:
        if comparison is None:
            return ["not in the baseline" if result.passed else "NOT PASSED"]
        verdict = "too noisy to tell" if comparison.allowed > NOISY else "ok"
        return [
            "SLOWER" if comparison.is_slower else verdict,
            comparison.contender,
            f"{comparison.old_speedup:.2f}×",
            f"{comparison.new_speedup:.2f}×",
            f"{comparison.slowdown - 1:+.0%}",
            f"{comparison.allowed - 1:+.0%}",
        ]

    print_table(
        ["case", "mode", "shape", "verdict", "contender", "baseline", "now", "time", "allowed"],
        [[*_label(result), *cells(result, comparison)] for result, comparison in rows],
        left=5,
        title="Speed-up over the best PyTorch, beside the baseline's",
    )
