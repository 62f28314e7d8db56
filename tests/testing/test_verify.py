"""Every declared case passes on every backend here, and a wrong kernel does not."""

import importlib
import json
from xml.etree import ElementTree

import pytest
import torch

from agrikern import layers, restore
from agrikern.ops import simam
from agrikern.ops.conv import cpu as conv_cpu
from agrikern.ops.norm_act import cpu as norm_cpu
from agrikern.parity.case import Call, Case
from agrikern.testing import verify
from agrikern.testing.catalog import is_model, select
from tests.support import spoil_kernel, use_threads

TARGETS = verify.targets()
BEST_CPU = [target for target in TARGETS if target.backend == "cpu"][-1:]


def is_in_suite(check):
    """Ops run on every CPU level. Layers and models add no kernel to them, so their other levels,
    and the slowest bf16 checks, are left to `agrikern verify`."""
    if check.target.backend == "gpu":
        return not is_model(check.case)
    if is_model(check.case):
        is_cheap = check.dtype is torch.float32 or check.case.name == "model/yolov5s"
        return is_cheap and check.target in BEST_CPU
    has_gradients = check.mode != "inference"
    is_slow = "layer/evc" in check.case.name and check.dtype is torch.bfloat16 and has_gradients
    return check.case.name.startswith("op/") or (check.target in BEST_CPU and not is_slow)


CHECKS = [
    pytest.param(check, id=f"{check.case.name}-{check.variant}")
    for check in filter(is_in_suite, verify.plan(select(), TARGETS))
]


@pytest.mark.parametrize("check", CHECKS)
def test_case_has_parity(check):
    is_threaded = check.case.name.startswith("op/") or check.case.name == "model/yolov5s"
    with use_threads(2 if is_threaded else 1):
        outcome = verify.run(check)
    assert outcome.ok, outcome.detail
    if check.dtype is torch.float32 and check.mode == "inference":
        assert outcome.status == "passed", outcome.detail


def outcome_of(name, mode):
    (case,) = select([name])
    return verify.run(verify.Check(case, BEST_CPU[0], torch.float32, mode))


@pytest.mark.parametrize(
    ("function", "spoil", "named"),
    [
        ("forward", lambda y: y * 1.0001, "output 0"),
        ("forward", lambda y: y.index_fill(1, torch.tensor([3]), torch.nan), "output 0"),
        ("backward", lambda r: (r[0] * 1.0001, r[1]), "gradient of input 0"),
        ("backward", lambda r: (r[0], r[1].flip(0)), "gradient of bn.weight"),
    ],
)
def test_wrong_kernel_fails(monkeypatch, function, spoil, named):
    spoil_kernel(monkeypatch, norm_cpu, f"bind_{function}", lambda result, *_: spoil(result))
    outcome = outcome_of("op/norm_act/relu-17", "training")
    assert outcome.status == "failed"
    assert outcome.detail.startswith(named)


def test_wrong_running_statistics_fail(monkeypatch):
    def spoil(statistics, z, mean, var, batches):
        var.mul_(1.0001)
        return statistics

    spoil_kernel(monkeypatch, norm_cpu, "bind_statistics", spoil)
    outcome = outcome_of("op/norm_act/relu-17", "training")
    assert outcome.status == "failed"
    assert outcome.detail.startswith("bn.running_var")


def test_kernel_that_raises_fails(monkeypatch):
    spoil_kernel(monkeypatch, conv_cpu, "bind_forward", lambda *_: 1 / 0)
    assert outcome_of("op/conv/dilated", "inference").detail.startswith("ZeroDivisionError")


def test_layer_that_runs_no_kernel_until_it_is_frozen_fails():
    case = Case("layer/plain", lambda: restore(layers.Bottleneck(16, 16)), [(2, 16, 7, 9)])
    check = verify.Check(case, BEST_CPU[0], torch.float32, "inference")
    assert verify.run(check).detail == "no kernel ran"


def test_inconclusive_check_is_not_reported_as_passed(command, tmp_path, monkeypatch):
    def cancelling(_, x):
        return simam((x + 100) - 100)

    case = Case("op/cancelling", lambda: Call(cancelling), [(2, 8, 6, 6)])
    monkeypatch.setattr(importlib.import_module("agrikern.cli.verify"), "select", lambda _: [case])
    status, out, _ = command("verify --target baseline --json r.json --junit r.xml")
    assert status == 1
    assert "INCONCLUSIVE op/cancelling [baseline-bfloat16-inference]" in out
    assert "3 passed, 0 failed, 3 inconclusive" in out
    assert not json.loads((tmp_path / "r.json").read_text())["passed"]
    assert len(ElementTree.parse(tmp_path / "r.xml").findall("testcase/failure")) == 3


def test_unknown_filter_is_named():
    with pytest.raises(ValueError, match="no case matches 'yolov9'"):
        select(["yolov9"])


@pytest.mark.parametrize("text", ["yolov5n", "model/yolov5n"])
def test_a_model_without_a_case_is_found_by_its_name(text):
    assert [case.name for case in select([text])] == ["model/yolov5n"]
