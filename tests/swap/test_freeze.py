import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import agrikern
from agrikern.ops.conv import Conv
from tests.support import error, kernels_run, randomized


@pytest.mark.parametrize("fused", [False, True])
def test_is_an_independent_snapshot(model, image, fused):
    model = model.fuse() if fused else model
    expected, frozen = model(image), agrikern.freeze(model.train())
    assert model.training
    assert not agrikern.explain(model).accelerated
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    first = frozen(image.requires_grad_())
    frozen(torch.rand_like(image))
    assert error(first, expected) < 1e-5
    assert not first[0].requires_grad


@pytest.mark.parametrize("stride", [1, 2])
def test_folds_repconv_into_one_conv(stride):
    layer, x = randomized(agrikern.layers.RepConv(8, 8, 3, stride)).eval(), torch.randn(1, 8, 7, 6)
    frozen = agrikern.freeze(layer)
    with kernels_run() as ran:
        result = frozen(x)
    assert ran == ["conv"]
    assert error(result, agrikern.restore(layer)(x)) < 1e-5


def test_sequential_of_torch_modules():
    model = randomized(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
    ).eval()
    frozen, x = agrikern.freeze(model), torch.randn(2, 3, 6, 6)
    with kernels_run() as ran:
        result = frozen(x)
    assert ran == ["conv"]
    assert error(result, model(x)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_dtype(model, image, dtype):
    rows = agrikern.freeze(model, dtype)(image.to(dtype))[0]
    assert rows.dtype == dtype
    assert error(rows, model(image)[0]) < max(10 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize(
    "misuse",
    [
        nn.Module.half,
        lambda f: f.train(),
        lambda f: f.to("meta"),
        pickle.dumps,
        copy.deepcopy,
        lambda f: f.load_state_dict({}),
    ],
)
def test_misuse_names_the_fix(model, misuse):
    frozen = agrikern.freeze(model)
    assert frozen.eval().float().to("cpu") is frozen
    with pytest.raises(RuntimeError, match=r"a frozen model cannot .*the original"):
        misuse(frozen)


@pytest.mark.parametrize("name", ["yolov5s-obstacle", "yolov7-wheat"])
def test_later_calls_skip_the_checks_and_give_the_same(name, monkeypatch):
    frozen = agrikern.freeze(randomized(agrikern.models.create(name)))
    images = [torch.rand(1, 3, 64, 96), torch.rand(2, 3, 96, 64)]
    expected = [frozen(x) for x in images]
    with pytest.raises(RuntimeError, match="to have 3 channels, but got 4"):
        frozen(torch.rand(1, 4, 64, 96))
    monkeypatch.setattr(Conv, "check", lambda _: 1 / 0)
    assert error([frozen(x) for x in images], expected) == 0


@pytest.mark.parametrize("name", ["model.0.filter", "model.2.left.norm", "model.2", "model.10.m.0"])
def test_hook_added_inside_is_called(model, image, name):
    frozen = agrikern.freeze(model)
    frozen(image)
    for network in (frozen.model, model):
        network.get_submodule(name).register_forward_hook(lambda _, __, y: 2 * y)
    assert error(frozen(image), model(image)) < 1e-5


def test_pruned_model(model, image):
    prune.l1_unstructured(model.model[0].filter, "weight", 0.5)
    assert error(agrikern.freeze(model)(image), model(image)) < 1e-5


def test_weights_are_folded_before_they_are_rounded():
    layer = randomized(agrikern.layers.Conv(1, 64, activation=False)).eval()
    layer.bn.bias.data.zero_()
    layer.bn.running_mean.zero_()
    x = torch.ones(1, 1, 1, 1)
    assert torch.equal(agrikern.freeze(layer, torch.bfloat16)(x.bfloat16()), layer(x).bfloat16())
