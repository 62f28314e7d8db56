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


@pytest.mark.parametrize(
    "then", [None, nn.BatchNorm2d(4)], ids=["masked", "under-batch-statistics"]
)
def test_rounding_at_a_kink_is_no_fault_but_a_real_shift_is(then):
    x = torch.randn(2, 4, 8, 8)
    x[0, 0, 0, 0] = -1e-7
    assert rule.check(nudged_relu(2e-7, then), [x], rule.Setting()).passed
    assert not rule.check(nudged_relu(1e-2, then), [x], rule.Setting()).passed


def test_allowance_is_twice_pytorchs_error_or_the_floor():
    reference = {"output 0": torch.ones(4, dtype=torch.float64)}

    def passes(ours, pytorch):
        results = [[{"output 0": reference["output 0"] + e}] for e in (ours, pytorch)]
        return rule.judge(results[0], reference, results[1]).passed

    assert passes(1.9e-3, 1e-3)
    assert not passes(2.1e-3, 1e-3)
    assert passes(0.9e-5, 0)
    assert not passes(1.1e-5, 0)
    assert not passes(1.0, torch.inf)


def test_small_fault_in_a_scalar_outlasts_more_draws():
    def call(self, x):
        fault = 0 if current_backend() == "reference" else 1e-4
        return x * (self.gamma + fault * (self.gamma - self.gamma.detach()))

    module, inputs = Case("scaled", lambda: Call(call, gamma=(1,)), [(2, 4, 8, 8)]).build()
    assert rule.check(module, inputs, rule.Setting()).worst.name == "gradient of gamma"
    assert not rule.check(module, inputs, rule.Setting()).passed
