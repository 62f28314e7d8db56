"""Convs fuse in any block, however its other work is written."""

import copy
import io
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import agrikern
from tests.program.graphs import counted_graphs
from tests.support import channels_last, error, kernels_run, randomized
from tests.swap import attention, host


def nodes(model):
    """Of its one program, counted by kind."""
    (program,) = agrikern.explain(model).programs.values()
    return Counter(re.findall(r"^(?:.* = )?([\w .]+)\(", program, re.MULTILINE))


def assert_same_as_plain(model, x):
    def results(net):
        torch.manual_seed(0)
        y = net(x)
        grads = torch.autograd.grad(y.sin().sum(), list(net.parameters()), materialize_grads=True)
        return y, torch.cat([grad.flatten() for grad in grads])

    plain = agrikern.restore(copy.deepcopy(model))
    assert error(results(model), results(plain)) < 1e-4
    assert error(agrikern.freeze(model)(x), plain.eval()(x)) < 1e-4


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.act = act

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


class Swish(nn.Module):
    @staticmethod
    def forward(x):
        return torch.sigmoid(x) * x


@pytest.mark.parametrize(
    ("act", "kind"),
    [
        (F.relu, "relu"),
        (Swish(), "silu"),
        (nn.ReLU6(inplace=True), "relu6"),
        (nn.Hardswish(inplace=True), "hardswish"),
        (nn.Hardsigmoid(), "hardsigmoid"),
        (nn.Mish(), "mish"),
        (lambda x: x / (1 + torch.exp(-x)), "silu"),
        (lambda x: x * F.softplus(x).tanh(), "mish"),
        (lambda x: x * (F.relu6(x + 3) / 6), "hardswish"),
        (lambda x: x * F.hardtanh(x + 3, 0.0, 6.0) / 6.0, "hardswish"),
        (lambda x: F.relu6(x + 3, inplace=True) / 6, "hardsigmoid"),
        (lambda x: x.clamp(min=0), "relu"),
        (lambda x: x * torch.sigmoid(1.001 * x), None),
        (lambda x: x.clamp(0, 1e4), None),
        (nn.GELU("tanh"), None),
    ],
)
def test_activations_however_they_are_spelt(act, kind):
    model = agrikern.accelerate(randomized(Block(act)))
    model.norm.weight.data.mul_(3)
    assert_same_as_plain(model, torch.randn(2, 8, 6, 7))
    report = agrikern.explain(model)
    assert re.findall(r"activation=(\w+)", report.programs[""]) == ([kind] if kind else [])
    assert (report.accelerated[""] == "conv") == bool(kind)


def bare():
    return randomized(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()))


def test_bare_sequential():
    model = agrikern.accelerate(bare())
    x = torch.randn(2, 3, 6, 6)
    assert_same_as_plain(model, x)
    assert agrikern.explain(copy.deepcopy(model)).accelerated == {"": "conv"}

    saved = io.BytesIO()
    torch.save(model, saved, _use_new_zipfile_serialization=False)
    assert b"agrikern." not in saved.getvalue()
    saved.seek(0)
    loaded = torch.load(saved, weights_only=False)
    assert error(loaded(x), model(x)) < 1e-5
    assert type(loaded) is type(agrikern.restore(model)) is nn.Sequential


def test_sequential_inside_a_block_that_runs_its_own_code():
    stranger = host.Stranger(3)
    stranger.inner = nn.Sequential(nn.Conv2d(3, 3, 1), nn.SiLU())
    with kernels_run() as ran:
        agrikern.accelerate(stranger)(torch.randn(2, 3, 4, 4))
    assert "conv" in ran


class NormThenAct(nn.BatchNorm2d):
    def forward(self, x):
        torch._assert(x.ndim == 4, f"got {x.ndim} dimensions")
        if self.training:
            self.num_batches_tracked.add_(1)
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.relu(F.batch_norm(x, *state, self.training, self.momentum, self.eps))


class OwnConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (0, 1, 0, 1)))


def test_subclasses_that_call_functions():
    model = agrikern.accelerate(randomized(nn.Sequential(OwnConv(3, 8, 3), NormThenAct(8))))
    x = torch.randn(2, 3, 8, 8)
    for stride in (1, 2):
        model[0].stride = stride
        assert_same_as_plain(model, x)
    assert model[1].num_batches_tracked == 2
    assert nodes(model) == {"torch pad": 1, "conv": 1, "to_contiguous": 1}


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_5", "mnasnet0_5"])
def test_light_backbones_are_one_program(name):
    model = agrikern.accelerate(torchvision.models.get_model(name, num_classes=3)).eval()
    assert_same_as_plain(randomized(model), torch.randn(2, 3, 48, 64))
    assert not agrikern.explain(model).skipped
    assert nodes(model)["norm_act"] <= 1


def with_block(block):
    model = nn.Sequential(host.Unit(3, 32), block, host.Unit(32, 8))
    return agrikern.accelerate(randomized(model))


@pytest.mark.parametrize("cls", attention.BLOCKS)
def test_pasted_block_is_one_replayed_region(cls):
    model = with_block(cls(32))
    for size in ((6, 8), (4, 4)):
        assert_same_as_plain(model, torch.randn(2, 3, *size))
    x = torch.randn(2, 3, 6, 8)
    with counted_graphs("cpu") as graphs:
        results = [model(x).detach() for _ in range(4)]
    assert torch.equal(results[0], results[-1])
    assert (graphs.captures, graphs.replays) == (2, 2)
    assert not any(name.startswith("opaque") for name in nodes(model))


@pytest.mark.parametrize("cls", [attention.SelfAttention, attention.ScaledQueries])
def test_written_out_attention_is_fused(cls):
    found = nodes(with_block(cls(32)))
    assert found["torch attend"] == 1
    assert not {"torch softmax", "torch matmul", "torch truediv"} & found.keys()


@pytest.mark.parametrize("convert", [torch.clone, channels_last])
def test_other_code_can_view_what_the_plain_model_made_contiguous(convert):
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.unit = host.Unit(3, 8)

        def forward(self, x):
            y = self.unit(x).contiguous()
            return y * 2, y.flatten(2) * 2

    for y in agrikern.accelerate(Flat())(convert(torch.randn(2, 3, 4, 4))):
        assert y.is_contiguous()


def test_tensor_made_from_sizes_is_the_callers_own():
    class Grid(Block):
        def forward(self, x):
            return self.conv(x), torch.arange(x.shape[2])

    model = agrikern.accelerate(Grid(None))
    for height in (4, 4, 5):
        _, grid = model(torch.randn(1, 8, height, 4))
        assert grid.tolist() == list(range(height))
        grid.zero_()
