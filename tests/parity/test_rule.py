import pytest
import torch
import torch.nn.functional as F
from torch import nn

from agrikern.parity import rule
from agrikern.parity.case import Call, Case
from agrikern.runtime.backend import current_backend


def nudged_relu(by, then=None):
    """A ReLU whose "kernel" sees its input moved a little, as rounding would."""

    def call(self, x):
        y = F.relu(x + (0 if current_backend() == "reference" else by))
        return self.then(y) if then else y

    return Call(call, then=then)


@pytest.mark.parametrize("then", [None, nn.BatchNorm2d(4)], ids=["alone", "under-batch-statistics"])
def test_rounding_at_a_kink_is_no_fault_but_a_real_shift_is(then):
    x = torch.randn(2, 4, 8, 8)
    x[0, 0, 0, 0] = -1e-7
    assert rule.check(nudged_relu(2e-7, then), [x], rule.Setting()).passed
    assert not rule.check(nudged_relu(1e-2, then), [x], rule.Setting()).passed


@pytest.mark.parametrize(("fault", "passes"), [(0, True), (1e-3, False)])
def test_kink_that_no_input_moves_may_flip_and_nothing_more(fault, passes):
    def call(self, x):
        is_ours = current_backend() != "reference"
        y = x * (1 + F.relu(self.weight + 2e-7 * is_ours))
        return y + is_ours * fault * (y - y.detach())

    module, inputs = Case("kinked", lambda: Call(call, weight=(80,)), [(2, 4, 8, 80)]).build()
    module.weight.data[:2] = torch.tensor([-1e-7, -3e-7])  # only the first is flipped
    verdict = rule.check(module, inputs, rule.Setting())
    assert verdict.passed == passes
    assert {finding.allowed for finding in verdict.findings} == {rule.FLOOR}


def test_flip_in_pytorchs_own_run_does_not_widen_the_allowance():
    def call(self, x):
        return self.bn(F.relu(x + 2e-7 * (x.dtype is torch.float32)))

    x = torch.randn(2, 4, 8, 8)
    x[0, 0, 0, 0] = -1e-7
    verdict = rule.check(Call(call, bn=nn.BatchNorm2d(4)), [x], rule.Setting())
    assert {finding.allowed for finding in verdict.findings} == {rule.FLOOR}


def test_one_copy_takes_every_call_with_its_statistics_restored_in_place():
    seen = []

    def call(self, x):
        if current_backend() != "reference" and x.is_contiguous():
            mean = self.bn.running_mean
            seen.append((id(self), mean.data_ptr(), *mean.tolist()))
        return self.bn(x)

    case = Case("norm", lambda: Call(call, bn=nn.BatchNorm2d(4)), [(2, 4, 8, 8)])
    assert rule.check(*case.build(), rule.Setting(), calls=4).passed
    assert seen == seen[:1] * 4
    assert rule.Setting(torch.device("cuda")).calls == 4


def test_allowance_is_twice_pytorchs_error_or_the_floor():
    def status(ours, pytorch):
        return rule.Comparison("output 0", "call 1", 100, 1.0, ours, [pytorch]).finding.status

    assert status(1.9e-3, 1e-3) == "passed"
    assert status(2.1e-3, 1e-3) == "failed"
    assert status(0.9e-5, 0) == "passed"
    assert status(1.1e-5, 0) == "failed"
    assert status(1.0, torch.inf) == "failed"
    assert status(torch.nan, 1e-3) == "failed"
    assert status(0, 0.049) == "passed"
    assert status(0, 0.051) == "inconclusive"
    assert status(0.2, 0.051) == "failed"


def test_small_fault_in_a_scalar_outlasts_more_draws():
    def call(self, x):
        fault = 0 if current_backend() == "reference" else 1e-4
        return x * (self.gamma + fault * (self.gamma - self.gamma.detach()))

    module, inputs = Case("scaled", lambda: Call(call, gamma=(1,)), [(2, 4, 8, 8)]).build()
    assert rule.check(module, inputs, rule.Setting()).worst.name == "gradient of gamma"
    assert not rule.check(module, inputs, rule.Setting()).passed
