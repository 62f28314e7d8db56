from functools import partial

import pytest
import torch
from torch import nn

import agrikern
from agrikern.models import ModelError, create
from tests.models.pickling import save_as_host
from tests.support import error, randomized


@pytest.fixture
def save(tmp_path):
    return partial(save_as_host, path=tmp_path / "best.pt")


@pytest.fixture
def model():
    return randomized(create("yolov7-tiny", 2)).eval()


def assert_same(loaded, model):
    x = torch.rand(1, 3, 64, 96)
    assert not loaded.training
    assert error(loaded(x), model(x)) < 1e-6


@pytest.mark.parametrize("fused", [False, True])
def test_half_precision_modules(save, model, fused):
    model = (model.fuse() if fused else model).half()
    model.names = ["bud", "flower"]
    loaded = agrikern.load(save(model))
    assert_same(loaded, model.float())
    assert loaded.names == {0: "bud", 1: "flower"}


def test_prefers_the_ema_and_takes_a_bare_module(save, model):
    assert_same(
        agrikern.load(save(model, wrap=lambda m: {"model": nn.Identity(), "ema": m})), model
    )
    assert_same(agrikern.load(save(model, wrap=lambda m: m)), model)


def test_saved_modules_outrank_the_yaml(save, model):
    model.model[0].act, model.model[1].act.negative_slope, model.model[2].bn.eps = (
        nn.Hardswish(),
        0.3,
        0.1,
    )
    assert_same(agrikern.load(save(model)), model)
    model.model[0].conv.stride = (1, 1)
    with pytest.raises(ModelError, match=r"model\.0\.conv has stride \(1, 1\)"):
        agrikern.load(save(model))


def test_runs_no_code(save, model, tmp_path):
    class Writes:
        def __reduce__(self):
            return torch.save, (1, str(tmp_path / "ran"))

    assert_same(agrikern.load(save(model, wrap=lambda m: {"model": m, "opt": Writes()})), model)
    assert not (tmp_path / "ran").exists()


def test_unusable_files(save, model):
    path = save(model)
    for content in (path.read_bytes()[:100_000], b"", b"nc: 2\n"):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"best\.pt: not a whole, safe PyTorch checkpoint"):
            agrikern.load(path)
    torch.save(model.state_dict(), path)
    with pytest.raises(ModelError, match="holds no detector"):
        agrikern.load(path)
