import json

import onnx
import pytest
import torch
from PIL import Image

import agrikern
from agrikern.detect import export_onnx
from agrikern.detect.networks import OnnxNetwork
from agrikern.models import Detector, ModelError
from agrikern.models.letterboxing import as_input
from tests.orchard import red_square
from tests.support import ROOT, error, randomized
from tests.swap.test_export import every_layer


def test_every_layer_exports_for_any_batch_and_size(tmp_path):
    model = randomized(every_layer()).eval()
    export_onnx(model, path := tmp_path / "model.onnx", image_size=64)
    assert hasattr(model.model[4], "bn")
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    axes = graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param for axis in axes] == ["batch", "", "height", "width"]
    weights = {tensor.name for tensor in graph.initializer}
    assert all(node.input[1] in weights for node in graph.node if node.op_type == "Conv")
    convs = {node.output[0] for node in graph.node if node.op_type == "Conv"}
    assert not [n for n in graph.node if n.op_type == "BatchNormalization" and n.input[0] in convs]
    assert str(ROOT).encode() not in path.read_bytes()
    network = OnnxNetwork(path, device="cpu")
    for shape in ((1, 16, 200, 3), (5, 88, 24, 3)):
        images = torch.randint(256, shape).byte()
        assert error(network(images).rows, model(as_input(images, "cpu"))[0]) < 1e-5


def test_commands_take_the_exported_file(red_finder, command, tmp_path):
    Image.fromarray(red_square(left=48, top=16)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text(f"0 {56 / 128} {24 / 96} {16 / 128} {16 / 96}")
    (tmp_path / "val.txt").write_text("a.png")
    (tmp_path / "data.yaml").write_text("val: val.txt\nnames: [red, yellow]")
    assert command("export red.safetensors")[0] == 0
    assert "exists already" in command("export red.safetensors")[2]

    assert command("predict red.onnx a.png --json found.json")[0] == 0
    ((box,),) = (i["boxes"] for i in json.loads((tmp_path / "found.json").read_text())["images"])
    assert (box["name"], box["box"]) == ("red", [48, 16, 64, 32])
    assert command("val red.safetensors red.onnx --data data.yaml --json scores.json")[0] == 0
    first, second = json.loads((tmp_path / "scores.json").read_text())["models"]
    for key in ("map50", "parameters", "gflops", "image_size", "confusion"):
        assert first[key] == second[key]

    stripped = onnx.load(tmp_path / "red.onnx")
    del stripped.metadata_props[:]
    onnx.save(stripped, tmp_path / "red.onnx")
    assert "lacks the metadata" in command("predict red.onnx a.png")[2]
    (tmp_path / "red.onnx").write_text("no model")
    assert "cannot load it" in command("predict red.onnx a.png")[2]


def test_a_wrong_score_fails_the_check_and_keeps_the_old_file(red_finder, tmp_path, monkeypatch):
    def fold_wrongly(model):
        model.model[-1].m[0].bias[4] += 0.1
        return model

    monkeypatch.setattr(Detector, "fuse", fold_wrongly)
    model = agrikern.load(red_finder)
    model.model[-1].m[0].bias.data[4] = -5
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(ModelError, match="the objectness values are off by"):
        export_onnx(model, path)
    assert path.read_text() == "old"
    assert set(tmp_path.iterdir()) == {path, red_finder}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out red.safetensors", "must end in .onnx"),
        ("--out missing/a.onnx", "does not exist"),
        ("--image-size 100", "multiple of 8"),
    ],
)
def test_wrong_options_are_refused(options, message, red_finder, command):
    code, _, errors = command(f"export red.safetensors {options}")
    assert (code, message in errors) == (2, True)
