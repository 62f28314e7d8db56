"""Faults on one path only, or small beside a kink's effect. Each must fail the check."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from agrikern import layers
from agrikern.parity import rule
from agrikern.parity.case import Case
from agrikern.parity.rule import Setting
from agrikern.runtime.backend import current_backend
from agrikern.swap import Frozen
from agrikern.testing import assert_parity, verify
from agrikern.testing.catalog import select
from agrikern.timing.bench import Options, measure

CPU = [target for target in verify.targets() if target.backend == "cpu"][-1]
CONV = Case("layer/planted", partial(layers.Conv, 8, 16), [(2, 8, 9, 7)])


class Faulty(nn.Module):
    """Passes a block's result through `fault(self, result)`, except under the reference backend."""

    def __init__(self, block, fault):
        super().__init__()
        self.block = block
        self.fault = fault
        self.calls = 0

    def forward(self, x):
        if current_backend() == "reference":
            return self.block(x)
        self.calls += 1
        return self.fault(self, self.block(x))


def planted(case, fault):
    return replace(case, module=lambda: Faulty(case.module(), fault))


def doubled_at(call):
    return lambda self, y: 2 * y if self.calls == call else y


def stale(self, y):
    return self.__dict__.setdefault("first", y)


def scaled_gradient(by):
    return lambda _, y: y + by * (y - y.detach())


def outcome_of(case, mode, dtype=torch.float32, target=CPU):
    return verify.run(verify.Check(case, target, dtype, mode))


@pytest.mark.parametrize("dtype", CPU.dtypes, ids=str)
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_doubled_warm_result(mode, dtype):
    case = planted(CONV, doubled_at(2))
    outcome = outcome_of(case, mode, dtype)
    assert outcome.status == "failed"
    assert "call 2, live" in outcome.detail
    assert "call 2, live" in measure(case, Setting(dtype=dtype, mode=mode), Options()).parity


def test_emulated_target_takes_the_first_call_only():
    target = replace(CPU, first_call_only=True)
    assert outcome_of(planted(CONV, doubled_at(2)), "inference", target=target).status == "passed"
    assert outcome_of(planted(CONV, doubled_at(1)), "inference", target=target).status == "failed"


def test_stale_result():
    outcome = outcome_of(planted(CONV, stale), "inference")
    assert outcome.status == "failed"
    assert "call 2, live" in outcome.detail


@pytest.mark.parametrize("call", [3, 4])
def test_fault_in_a_replayed_call(call, monkeypatch):
    monkeypatch.setattr(Setting, "calls", Setting(torch.device("cuda")).calls)
    outcome = outcome_of(planted(CONV, doubled_at(call)), "training")
    assert outcome.status == "failed"
    assert f"call {call}, live" in outcome.detail


@pytest.mark.parametrize("dtype", CPU.dtypes, ids=str)
def test_fault_in_the_frozen_form(dtype, monkeypatch):
    right = Frozen.forward
    monkeypatch.setattr(Frozen, "forward", lambda self, x: 1.05 * right(self, x))
    outcome = outcome_of(CONV, "inference", dtype)
    assert outcome.status == "failed"
    assert "call 1, frozen" in outcome.detail
    assert "frozen" in measure(CONV, Setting(dtype=dtype, mode="inference"), Options()).parity
    with pytest.raises(AssertionError, match=r"\(Conv\): output 0 is off .* \(call 1, frozen"):
        assert_parity(layers.Conv(8, 16), torch.rand(2, 8, 9, 7), dtype)


@pytest.mark.parametrize("dtype", CPU.dtypes, ids=str)
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_fault_between_the_blocks_of_a_warm_model(mode, dtype):
    def fault(self, y):
        return 2 * y if self.calls > 1 and self.training == (mode == "training") else y

    with pytest.raises(AssertionError, match=rf"in {mode}, the whole model's output.*call [23]"):
        assert_parity(Faulty(layers.Conv(8, 16), fault), torch.rand(2, 8, 9, 7), dtype)


def test_tenth_of_a_percent_in_fp32_sim_sppf():
    """At this size some ReLUs and maxima are within fp32's rounding of their kinks."""
    case = Case("layer/planted", partial(layers.SimSPPF, 64, 64), [(4, 64, 20, 20)])
    verdict = rule.check(*planted(case, scaled_gradient(1e-3)).build(), Setting())
    gradients = [finding for finding in verdict.findings if finding.name.startswith("gradient")]
    assert {finding.status for finding in gradients} == {"failed"}


@pytest.mark.parametrize("mode", ["eval", "training"])
@pytest.mark.parametrize("name", ["layer/cbam$", "op/gates/normed-max-first"])
def test_five_percent_in_bf16_cbam(name, mode):
    (case,) = select([name])
    outcome = outcome_of(planted(case, scaled_gradient(0.05)), mode, torch.bfloat16)
    assert outcome.status == "failed"
    assert outcome.detail.startswith("gradient of input 0")


def test_bf16_gradient_of_evc_that_batch_statistics_nearly_cancel():
    def fault(self, y):
        self.block.l_MLP.norm1.weight.register_hook(torch.zeros_like)
        return y

    (case,) = select(["layer/evc$"])
    setting = Setting(dtype=torch.bfloat16)
    verdict = rule.check(*planted(case, fault).build(), setting, calls=1)
    assert verdict.status == "failed"
    assert verdict.worst.name == "gradient of block.l_MLP.norm1.weight"
