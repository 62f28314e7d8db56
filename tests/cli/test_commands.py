import importlib.metadata
import json
from xml.etree import ElementTree

import pytest
import torch

import agrikern
from agrikern.models import storage
from agrikern.models.catalog import NAMES
from agrikern.ops.max_pool import cpu as max_pool_cpu
from agrikern.runtime import native
from agrikern.testing.catalog import is_model, resized, select
from tests.support import run_python

ROWS = [[-1, 1, "Conv", [8, 3, 4]], [-1, 1, "MP", []], [[-1], 1, "Detect", ["nc", "anchors"]]]


def test_info():
    assert f"cpu kernels   {native.level()}" in run_python("-m", "agrikern", "info")


@pytest.mark.parametrize("broken", [False, True])
def test_verify(command, tmp_path, monkeypatch, broken):
    if broken:
        monkeypatch.setattr(max_pool_cpu, "forward", lambda _, out: out.zero_())
    status, out, progress = command(
        "verify max_pool/odd --target baseline --json r.json --junit r.xml"
    )
    report, suite = (
        json.loads((tmp_path / "r.json").read_text()),
        ElementTree.parse(tmp_path / "r.xml"),
    )
    assert status == int(broken)
    assert ("FAILED op/max_pool/odd" in out) == broken
    assert "op/max_pool/odd" in progress
    assert report["passed"] != broken
    assert len(report["checks"]) == len(suite.findall("testcase")) == 6
    assert len(suite.findall("testcase/failure")) == 6 * broken


def test_version(command):
    assert command("--version")[:2] == (0, f"agrikern {importlib.metadata.version('agrikern')}\n")


def test_train_help_names_the_models(command):
    out = command("train --help")[1]
    assert all(name in out for name in NAMES)


def test_list_shows_each_case_at_its_size(command, tmp_path):
    model = agrikern.models.Detector({"nc": 1, "anchors": [[3, 4]], "backbone": ROWS, "head": []})
    model.image_size = 192
    storage.write(tmp_path / "best.safetensors", storage.Stored(model, None, {}))

    def listed(arguments):
        rows = map(str.split, command(f"bench --list {arguments}")[1].splitlines())
        return {row[0]: row[1] for row in rows if row and "/" in row[0]}

    assert list(listed("")) == [case.name for case in select(timed=True)]
    assert listed("best.safetensors") == {"model/best.safetensors": "1×3×192×192"}
    assert listed("best.safetensors --image-size 64") == {"model/best.safetensors": "1×3×64×64"}
    assert listed("yolov5n --image-size 96,64") == {"model/yolov5n-96x64": "1×3×96×64"}
    assert listed("layer/cbam --shape 2,48,30,50") == {"layer/cbam": "2×48×30×50"}


@pytest.mark.parametrize("key", ["opt", "train_args"])
def test_hosts_checkpoint_runs_at_its_own_size(tmp_path, key):
    model = agrikern.models.Detector({"nc": 1, "anchors": [[3, 4]], "backbone": ROWS, "head": []})
    torch.save({"model": model, key: {"imgsz": 200}}, tmp_path / "best.pt")
    (case,) = select([str(tmp_path / "best.pt")], timed=True)
    assert case.input_shapes() == [[1, 3, 224, 224]]


def test_every_op_and_layer_takes_a_shape():
    kinds = {case.at_shape or case: case for case in select(timed=True) if not is_model(case)}
    for case in kinds.values():
        shape = (2, 4 if "box_loss" in case.name else 96, 6, 10)
        (result,) = resized([case], shape=shape)
        assert list(shape) in result.input_shapes(), case.name


def test_bench(command, tmp_path):
    status, out, _ = command(
        "bench op/norm_act --shape 2,48,30,50 --device cpu --seconds 0 --json r.json --chart r.png"
    )
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert status == 0
    assert "2×48×30×50" in out
    assert "GB/s" in out
    assert [(r["mode"], r["batch_size"]) for r in results] == [("inference", 2), ("training", 2)]
    assert {"eager", "channels_last", "accelerated", "frozen"} <= results[0]["milliseconds"].keys()
    assert results[0]["shapes"] == [[2, 48, 30, 50]]
    assert results[0]["spread"].keys() == results[0]["milliseconds"].keys()
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify nothing", "no case matches 'nothing'"),
        ("verify --target sse", "--target must be one of baseline"),
        ("bench --json missing/r.json", "the folder missing does not exist"),
        ("bench cbam --shape 2,48,30", "--shape must be positive integers such as"),
        ("bench cbam --shape 2,0,3,3", "--shape must be positive integers such as"),
        ("bench --shape 2,8,3,3", "--shape needs the name"),
        ("bench cbam --shape 2,8,3,3 --batch-size 2", "leave --batch-size out"),
        ("bench bifpn --shape 2,8,3,4", "needs even sides, got 3×4"),
        ("bench c3hb --shape 2,6,4,4", "layer/c3hb-p3 cannot take --shape 2,6,4,4"),
        ("bench yolov5s-640 --shape 2,3,64,64", "a model takes --image-size"),
        ("bench cbam --image-size 64", "an op or a layer takes --shape"),
        ("bench yolov5n --image-size 100", "must be a multiple of 32"),
        ("bench op/decode --mode training", "none of these cases has a backward pass"),
        ("bench --seconds inf", "--seconds must be a finite number"),
        ("bench --json r.json --baseline r.json", "would overwrite the baseline"),
    ],
)
def test_mistake_is_one_line(command, line, message):
    status, _, printed = command(line)
    assert status == 2
    assert message in printed
    assert printed.count("\n") == 1


def test_verify_a_checkpoint(command, tmp_path, monkeypatch):
    model = agrikern.models.Detector({"nc": 1, "anchors": [[3, 4]], "backbone": ROWS, "head": []})
    storage.write(tmp_path / "best.safetensors", storage.Stored(model, None, {}))
    line = f"verify best.safetensors --target {native.level()}"
    assert command(line)[0] == 0
    right = max_pool_cpu.forward
    monkeypatch.setattr(max_pool_cpu, "forward", lambda x, out: right(x, out) or out.mul_(1.01))
    code, printed, _ = command(line)
    assert (code, "model.1 (MP): output 0 is off by 1.00e-02" in printed) == (1, True)
    assert command("verify missing.pt")[0] == 2
