import pytest
import torch
from torch import nn

import agrikern
from agrikern import layers
from agrikern.ops.pyramid import cpu as pyramid_cpu
from agrikern.parity.runs import Setting
from agrikern.testing import assert_parity
from agrikern.testing.conditioning import tame_growth
from agrikern.testing.models import DEEP, check_model
from tests.support import randomized
from tests.swap import host


def test_passes_and_leaves_the_model_alone():
    model = host.Model().eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_parity(model, torch.rand(2, 3, 32, 48))
    assert not model.training
    assert not agrikern.explain(model).accelerated
    assert all(torch.equal(before[name], tensor) for name, tensor in model.state_dict().items())


def test_names_the_first_block_that_differs(monkeypatch):
    right = pyramid_cpu.forward
    monkeypatch.setattr(pyramid_cpu, "forward", lambda *args: right(*args) * 1.01)
    with pytest.raises(AssertionError, match=r"model\.5 \(Pooling\): output 0 is off by \d"):
        assert_parity(host.Model(), torch.rand(2, 3, 32, 48))


def test_model_with_nothing_to_check_fails():
    with pytest.raises(AssertionError, match="no fused kernel ran"):
        assert_parity(nn.Linear(4, 4), torch.rand(1, 3, 4, 4))


def test_deep_backbone_trains_block_by_block():
    backbone = host.Skip(4)
    backbone.first = nn.Sequential(*(host.Unit(4, 4) for _ in range(DEEP)))
    verdict = check_model(agrikern.accelerate(backbone), [torch.rand(2, 4, 6, 6)], Setting())
    assert verdict.passed
    assert any(finding.name.startswith("first.7 (Unit)") for finding in verdict.findings)


def test_a_block_with_dropout_is_checked_without_it():
    block = nn.Sequential(layers.Conv(8, 8), nn.Dropout(0.5), layers.Conv(8, 8))
    assert_parity(block, torch.randn(2, 8, 6, 6))
    assert block[1].p == 0.5


def test_random_weights_are_kept_from_growing_along_residuals():
    stack = randomized(nn.Sequential(*(layers.Bottleneck(16, 16) for _ in range(40)))).eval()
    x = torch.randn(2, 16, 6, 6)
    assert stack(x).std() > 1000
    tame_growth(stack, [x])
    assert stack(x).std() < 100
