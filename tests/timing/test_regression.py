"""Every time here is made up."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from agrikern.cli import bench as bench_command
from agrikern.timing.measurement import Measurement
from agrikern.timing.regression import ATTEMPTS, compare, measure_against

LINE = "bench layer/cbam-p5 --mode inference --device cpu --baseline old.json"


def row(spread=0.02, rounds=25, **changes):
    times = {"eager": 10.0, "channels_last": 8.0, "accelerated": 4.0, "frozen": 2.0} | changes
    return Measurement(
        case="layer/cbam-p5",
        mode="inference",
        batch_size=4,
        shapes=[[4, 512, 20, 20]],
        parity="",
        passed=True,
        milliseconds=times,
        spread=dict.fromkeys(times, spread),
        rounds=rounds,
        floor_milliseconds=1.0,
        bound="memory",
        teraflops_per_second=0.0,
        gigabytes_per_second=3.0,
        peak_megabytes={"eager": 2.0, "ours": 1.0},
    )


def baseline(*, device="cpu", without=(), **changes):
    fields = {key: x for key, x in (asdict(row()) | changes).items() if key not in without}
    return json.dumps({"machine": {}, "device": device, "dtype": "float32", "results": [fields]})


@pytest.mark.parametrize(
    ("new", "is_slower"),
    [
        (row(), False),
        (row(eager=30, channels_last=24, accelerated=12, frozen=6), False),  # a slower machine
        (row(eager=5, channels_last=4, accelerated=4, frozen=2), True),  # a faster one hides it
        (row(frozen=2.2), False),
        (row(frozen=2.6), True),
        (row(frozen=2.6, spread=0.4), False),
        (row(frozen=2.6, spread=0.4, rounds=2500), True),
        (row(accelerated=6), True),  # though our fastest is as it was
        (row(compiled=1), False),  # a rival that the baseline did not have
    ],
)
def test_only_ratios_beyond_the_noise_count(new, is_slower):
    assert compare(row(), new).is_slower == is_slower


def test_slowdown_must_show_in_every_attempt():
    slow = row(frozen=4)
    attempts = iter([slow] * (ATTEMPTS - 1) + [row()])
    assert not measure_against(row(), lambda: next(attempts))[1].is_slower
    assert measure_against(row(), lambda: slow)[1].is_slower


@pytest.mark.parametrize(
    ("new", "options", "status", "verdict"),
    [
        (row(), "", 0, " ok "),
        (row(frozen=4), "", 1, "SLOWER"),
        (row(frozen=4), "--tolerance 1.5", 0, "+100%"),
        (row(spread=3), "", 0, "too noisy to tell"),
        (replace(row(), passed=False, milliseconds={}), "", 1, "NOT PASSED"),
        (row(), "layer/cbam-p4", 0, "not in the baseline"),
    ],
)
def test_exit_status(command, tmp_path, monkeypatch, new, options, status, verdict):
    (tmp_path / "old.json").write_text(baseline())
    monkeypatch.setattr(bench_command, "measure", lambda case, *_: replace(new, case=case.name))
    code, out, _ = command(f"{LINE} {options}")
    assert code == status
    assert verdict in out.partition("beside the baseline's")[2]


def test_written_results_serve_as_a_baseline(command, monkeypatch):
    monkeypatch.setattr(bench_command, "measure", lambda *_: row())
    assert command(LINE.replace("--baseline", "--json"))[0] == 0
    monkeypatch.setattr(bench_command, "measure", lambda *_: row(frozen=3))
    assert command(f"{LINE} --json new.json")[0] == 1
    (comparison,) = json.loads(Path("new.json").read_text())["comparisons"]
    assert (comparison["contender"], comparison["old_speedup"]) == ("frozen", 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "is not a baseline"),
        (baseline()[:-9], "is not a baseline"),
        ("[]", "is not a baseline"),
        ('{"machine": {}, "checks": []}', "it has no 'device'"),
        (baseline(without=("shapes", "spread", "rounds")), "from agrikern 0.2.0"),
        (baseline(milliseconds=row(eager=float("nan")).milliseconds), "no positive number"),
        (baseline(milliseconds=row(eager="fast").milliseconds), "is not a baseline"),
        (baseline(spread=row(spread=float("inf")).spread), "negative or no number"),
        (baseline(milliseconds={}), "lacks some times"),
        (baseline(rounds=0), "no positive number"),
        (baseline(device="cuda"), "was timed on cuda in float32"),
        (baseline(case="layer/other"), "has no timed row"),
        (baseline(shapes=[[1, 512, 20, 20]]), "has no timed row"),
        (baseline(passed=False), "has no timed row"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_unusable_baseline_is_refused_before_any_timing(command, tmp_path, text, message):
    if text is not None:
        (tmp_path / "old.json").write_text(text)
    status, out, error = command(LINE)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert message in error
