"""What a fork changed in its blocks is honoured or refused, and never dropped."""

import json
from collections import OrderedDict

import pytest
import safetensors
import torch
from torch import nn

import agrikern
from agrikern.models import Detector, ModelError, storage
from tests.models.pickling import save_as_host
from tests.support import error, randomized


class DropPath(nn.Module):
    def __init__(self, drop_prob):
        super().__init__()
        self.drop_prob = drop_prob


class h_sigmoid(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU6()


class h_swish(nn.Module):
    def __init__(self):
        super().__init__()
        self.sigmoid = h_sigmoid()


def config_with(module, *arguments):
    sources = [0, 0] if module.startswith("BiFPN") else -1
    return {
        "nc": 1,
        "anchors": [[4, 6]],
        "backbone": [[-1, 1, "Conv", [32, 3, 2]], [sources, 1, module, list(arguments)]],
        "head": [[[1], 1, "Detect", ["nc", "anchors"]]],
    }


def model_with(module, *arguments):
    return randomized(Detector(config_with(module, *arguments))).eval()


def edit(model, path, value):
    owner, _, name = f"model.{path}".rpartition(".")
    setattr(model.get_submodule(owner), name, value)


@pytest.fixture
def reload(tmp_path):
    return lambda model: agrikern.load(save_as_host(model, tmp_path / "fork.pt"))


@pytest.fixture
def image():
    return torch.randn(2, 3, 16, 24)


@pytest.mark.parametrize(
    ("module", "path", "value"),
    [
        ("SimAM", "1.e_lambda", 16),
        ("C3", "1.m.0.add", False),
        ("C3", "1.cv3.act", nn.ELU(0.3)),
        ("C3", "1.cv3.bn.eps", 0.5),
        ("BoT3", "1.m.0.add", False),
        ("MHSA", "1.heads", 2),
        ("BiFPN_Add2", "1.epsilon", 0.5),
        ("gnconv", "1.scale", 1 / 3),
        ("HorBlock", "1.norm2.eps", 0.5),
        ("CrissCrossAttention", "1.recurrence", 2),
        ("CoordAtt", "1.act", nn.ReLU()),
        ("SAConv2d", "1.act", nn.ReLU()),
        ("EVCBlock", "1.act1", nn.SiLU()),
        ("EVCBlock", "1.l_MLP.norm1.eps", 0.5),
        ("EVCBlock", "1.lvc.LVC.4.eps", 50.0),
    ],
)
def test_setting_is_honoured_and_saved_again(reload, image, tmp_path, module, path, value):
    model = model_with(module, 32, *[3] * (module == "SAConv2d"))
    with agrikern.use_backend("reference"):
        unedited = model(image)
        edit(model, path, value)
        expected = model(image)
    assert error(unedited, expected) > 1e-4
    loaded = reload(model)
    storage.write(tmp_path / "ours.safetensors", storage.Stored(loaded, None, {}))
    for result in (loaded, agrikern.load(tmp_path / "ours.safetensors")):
        assert error(result(image), expected) < 2e-5


@pytest.mark.parametrize(
    ("row", "path", "value", "message"),
    [
        (["C3", 32], "1.m.0.cv2.conv.padding_mode", "reflect", "has padding_mode 'reflect'"),
        (["SAConv2d", 32, 3], "1.padding_mode", "reflect", "has padding_mode 'reflect'"),
        (["SAConv2d", 32, 3], "1.dilation", (2, 2), r"has dilation \(2, 2\)"),
        (["MP"], "1.m.ceil_mode", True, "has ceil_mode True"),
        (["MP"], "1.m", nn.AvgPool2d(2, 2), "is a AvgPool2d"),
        (["nn.Upsample", None, 2, "bilinear"], "1.align_corners", True, "has align_corners True"),
        (["EVCBlock", 32], "1.l_MLP.norm1.num_groups", 4, "has num_groups 4"),
        (["EVCBlock", 32], "1.lvc.LVC.2", nn.SiLU(), "is a SiLU"),
        (["CBAM", 32], "1.residual", True, "has residual True"),
        (["CBAM", 32], "1.channel_attention.relu", nn.LeakyReLU(0.1), "is a LeakyReLU"),
        (["CoordAtt", 32], "1.pool_h", nn.AdaptiveAvgPool2d(1), "has output_size 1"),
        (["SE", 32], "1.fc.3", nn.Hardsigmoid(), "is a Hardsigmoid"),
        (["HorBlock", 32], "1.act", nn.GELU("tanh"), "has approximate 'tanh'"),
        (["MHSA", 32], "1.softmax", nn.Softmax(2), "has dim 2"),
        (["SimAM"], "1.e_lambda", "big", "cannot be 'big'"),
        (["SimAM"], "1", nn.Identity(), "is a Identity"),
        (["SimAM"], "2.f", [0], r"has f \[0\]"),
        (["SimAM"], "1.gain", torch.tensor([2.0]), r"has gain \[2.0\]"),
    ],
)
def test_other_setting_is_refused_by_name(reload, row, path, value, message):
    model = model_with(*row)
    edit(model, path, value)
    with pytest.raises(ModelError, match=rf"fork\.pt: model\.{path[0]}\S* {message}"):
        reload(model)


@pytest.mark.parametrize(
    ("module", "extras"),
    [
        ("CBAM", {"channel_attention.relu": nn.ReLU(), "pool": nn.AdaptiveMaxPool2d((1, 1))}),
        ("SE", {"fc.1": nn.ReLU(inplace=True), "fc.3": nn.Sigmoid(), "channels": 32}),
        ("ECA", {"avg_pool": nn.AdaptiveAvgPool2d(1), "sigmoid": nn.Sigmoid(), "k_size": 3}),
        ("CoordAtt", {"pool_h": nn.AdaptiveAvgPool2d((None, 1)), "act": h_swish()}),
        ("HorBlock", {"act": nn.GELU(), "gnconv.order": 5, "gnconv.dims": [2, 4, 8, 16, 32]}),
        ("CrissCrossAttention", {"softmax": nn.Softmax(3), "INF": torch.diag}),
        ("C3", {"_agrikern": True, "_agrikern_hooks": OrderedDict(), "drop": nn.Dropout(0.1)}),
    ],
)
def test_forks_spelling_of_the_same_block_loads(reload, image, module, extras):
    model = model_with(module, 32)
    expected = model(image)
    for path, value in extras.items():
        edit(model, f"1.{path}", value)
    loaded = reload(model)
    assert error(loaded(image), expected) < 1e-6
    assert "overrides" not in loaded.yaml


def test_forks_names_for_settings(reload):
    model = model_with("BottleneckTransformer", 32)
    del model.model[1].add, model.model[0].act
    model.model[1].shortcut = False
    model.model[0].relu = nn.ReLU()
    assert reload(model).yaml["overrides"] == {"model.0.act": "nn.ReLU()", "model.1.add": False}
    model = model_with("HorBlock", 32)
    model.model[1].drop_path = DropPath(0.2)
    assert reload(model).model[1].drop_path == 0.2


@pytest.mark.parametrize("arguments", [[32], [32, 32], [32, None, True]])
def test_nam_attention_takes_the_forks_keys(reload, image, arguments):
    model = model_with("NAMAttention", *arguments)
    nam = model.model[1]
    nam.bn2.eps = 0.5
    expected = model(image)
    nam.Channel_Att = nn.ModuleDict({"bn2": nam.bn2})
    del nam.bn2, nam.spatial_bn
    assert error(reload(model)(image), expected) < 1e-6
    fresh = Detector(model.yaml)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh.model[1].bn2.weight, nam.Channel_Att.bn2.weight)


def test_format_1_keeps_a_spatial_gate_that_a_number_switched_on(image, tmp_path):
    model = model_with("NAM", 32, True)
    model.yaml = config_with("NAM", 32, 16)
    storage.write(tmp_path / "old.safetensors", storage.Stored(model, None, {}))
    assert error(agrikern.load(tmp_path / "old.safetensors")(image), model(image)) == 0


@pytest.mark.parametrize(("overrides", "version"), [({}, 1), ({"model.1.e_lambda": 1}, 2)])
def test_only_overrides_need_format_2(tmp_path, overrides, version):
    model = Detector(config_with("SimAM") | {"overrides": overrides})
    storage.write(tmp_path / "a.safetensors", storage.Stored(model, None, {}))
    with safetensors.safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert json.loads(file.metadata()["agrikern"])["version"] == version


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([1], "overrides must map"),
        ({"model.9.act": "nn.ReLU()"}, "model.9.act is no setting"),
        ({"model.0.conv.stride": 1}, "model.0.conv.stride is no setting"),
        ({"model.0.act": 3}, "model.0.act cannot be 3"),
    ],
)
def test_wrong_overrides(overrides, message):
    with pytest.raises(ModelError, match=message):
        Detector(config_with("SimAM") | {"overrides": overrides})
