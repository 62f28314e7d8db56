"""Whatever a forward reads decides what runs, for each block and on each call."""

import copy
import enum
import types

import numpy as np
import pytest
import torch
from torch import nn

import agrikern
from agrikern import layers
from tests.support import error, kernels_run, randomized


class Mode(enum.Enum):
    ADD = 0
    PLAIN = 1


def assert_same_as_plain(model, x, fused=True):
    expected = agrikern.restore(copy.deepcopy(model))(x.clone())
    with kernels_run() as ran:
        assert error(model(x.clone()), expected) < 1e-5
    assert ran or not fused


@pytest.mark.parametrize(
    ("setting", "adds"),
    [
        (np.bool_, lambda self: self.add),
        (lambda same: Mode.ADD if same else Mode.PLAIN, lambda self: self.add is Mode.ADD),
        (lambda same: {"add": same}, lambda self: self.add["add"]),
        (lambda same: types.SimpleNamespace(on=same), lambda self: self.add.on),
        (lambda same: None, lambda self: self.conv.in_channels == self.conv.out_channels),
    ],
    ids=["numpy", "enum", "dict", "object", "child"],
)
@pytest.mark.parametrize("switch", [agrikern.accelerate, agrikern.freeze])
def test_blocks_of_one_class_keep_their_own_wiring(setting, adds, switch):
    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)
            self.act = nn.SiLU()
            self.add = setting(inputs == outputs)

        def forward(self, x):
            y = self.act(self.conv(x))
            return x + y if adds(self) else y

    model = nn.Sequential(Block(4, 8), Block(8, 8), Block(8, 16)).eval()
    x = torch.randn(1, 4, 6, 6)
    expected = model(x)
    with kernels_run() as ran:
        assert error(switch(model)(x), expected) < 1e-5
    assert ran.count("conv") == 3


def test_probed_block_follows_a_plain_tensor():
    class Tempered(nn.Module):
        def __init__(self, temperature):
            super().__init__()
            self.down = nn.Conv2d(8, 2, 1)
            self.up = nn.Conv2d(2, 8, 1)
            self.temperature = torch.tensor(temperature)

        def forward(self, x):
            hidden = self.down(x.mean((2, 3), keepdim=True)).relu()
            return x * torch.sigmoid(self.up(hidden) / self.temperature)

    model = agrikern.accelerate(randomized(nn.Sequential(Tempered(3.0), Tempered(1.0))))
    x = torch.randn(2, 8, 4, 4)
    assert_same_as_plain(model, x, fused=False)
    model[1].temperature.fill_(0.2)
    assert_same_as_plain(model, x, fused=False)


def test_autocast_that_a_forward_turns_off_stays_off():
    class InFloat32(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(8, 8, 1)

        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return self.conv(x)

    with torch.autocast("cpu"):
        assert agrikern.accelerate(InFloat32())(torch.randn(1, 8, 4, 4)).dtype is torch.float32


def pad_by_reflection(model):
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and conv.kernel_size != (1, 1):
            conv.padding_mode = "reflect"


EDITS = {
    "bias in SE": (layers.SE, lambda m: m.fc.update({"2": nn.Linear(2, 32)})),
    "bias in CBAM": (
        layers.CBAM,
        lambda m: m.spatial_attention.update({"conv": nn.Conv2d(2, 1, 7, padding=3)}),
    ),
    "reflect in CBAM": (layers.CBAM, pad_by_reflection),
    "reflect in HorBlock": (lambda c: layers.HorBlock(c, layer_scale=1.0), pad_by_reflection),
    "hardswish in EVC": (layers.EVCBlock, lambda m: m.lvc.LVC.__setitem__(2, nn.Hardswish())),
    "stride as an int": (lambda c: layers.Conv(c, c), lambda m: setattr(m.conv, "stride", 2)),
}


@pytest.mark.parametrize(("make", "edit"), EDITS.values(), ids=EDITS)
@torch.no_grad()
def test_our_layers_obey_edits(make, edit):
    layer = randomized(make(32)).eval()
    x = torch.randn(2, 32, 8, 8)
    layer(x)
    edit(layer)
    assert_same_as_plain(layer, x, fused=False)
