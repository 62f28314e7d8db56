"""`explain` says on one screen how much is fused, and what is left."""

import pytest
import torch
from torch import nn

import agrikern
from tests.swap import host


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        return self.conv(x) if x.shape[2] > 1 else x


def test_shares_and_the_costliest_blocks():
    model = nn.Sequential(
        host.Unit(4, 8), Branching(), Branching(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 10)
    )
    report = agrikern.explain(agrikern.accelerate(model), torch.rand(2, 4, 4, 4))
    unit, branching, linear = 16 * 4 * 8, 16 * 9 * 8 * 8, 32 * 10
    total = unit + 2 * branching + linear
    assert report.fused_share == pytest.approx(unit / total)
    assert report.unfused == pytest.approx(
        {"1": branching / total, "2": branching / total, "": linear / total}
    )
    assert str(report).splitlines()[3].startswith("  95.7%  Branching (1 and 1 more): its forward")
    assert "of the weights are fused" in str(agrikern.explain(model))


def test_a_detector_fits_one_screen():
    model = agrikern.models.create("yolov5s-obstacle")
    report = agrikern.explain(model, torch.rand(2, 3, 64, 64))
    assert str(report).startswith("100.0% of the FLOPs are fused.")
    assert len(str(report).splitlines()) < 6 < 100 < len(report.table().splitlines())
    assert agrikern.explain(agrikern.restore(model)).fused_share == 0
