import copy
import pickle
import sys

import pytest
import torch
from torch import nn

import agrikern
from agrikern.runtime import backend
from agrikern.swap import graphs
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
    images = [torch.rand(shape) for shape in ((1, 3, 64, 96), (2, 3, 96, 64), (1, 3, 64, 96))]
    with kernels_run():  # while kernels are listed, every call is checked
        expected = [frozen(x) for x in images]
    for x, wanted in zip(images, expected, strict=True):
        assert error(frozen(x), wanted) == 0
    checks, check = [], agrikern.ops.conv._check
    monkeypatch.setattr(agrikern.ops.conv, "_check", lambda *args: checks.append(0) or check(*args))
    assert error(frozen(images[1]), expected[1]) == 0
    assert len(checks) <= 2  # EVC's stem
    with pytest.raises(ValueError, match="weight must have shape"):
        frozen(torch.rand(1, 4, 64, 96))


class Recorder:
    """Stands in for CUDA, to show when a frozen model captures."""

    captured = ()

    def capture(self, run, x):
        if x.shape[3] == 13:
            raise RuntimeError("operation not permitted when stream is capturing")
        Recorder.captured += (x.shape[3],)
        return run


def test_graphs_are_bounded_and_need_a_wholly_known_model(model, monkeypatch):
    monkeypatch.setattr(Recorder, "captured", ())
    monkeypatch.setattr(graphs, "Capturer", Recorder)
    monkeypatch.setattr(sys.modules["agrikern.swap.freeze"], "can_replay", lambda _: True)
    assert agrikern.freeze(model)._graphs is None  # it has a block that we do not know
    watched = agrikern.layers.C3(8, 8)
    watched.cv1.register_forward_hook(lambda *_: None)
    assert agrikern.freeze(watched)._graphs is None
    assert all(
        agrikern.freeze(agrikern.models.create(name))._graphs
        for name in ("yolov5s-leaf", "yolov7-tiny")
    )

    frozen = agrikern.freeze(agrikern.layers.C3(8, 8))
    frozen(torch.rand(1, 8, 2, 13))
    with pytest.raises(backend.KernelError, match="could not be captured"):
        frozen(torch.rand(1, 8, 2, 13))
    for width in (40, *range(1, 12), *range(1, 12), 1):
        frozen(torch.rand(1, 8, 2, width))
    assert Recorder.captured == tuple(range(1, 1 + graphs.MAX_GRAPHS))
