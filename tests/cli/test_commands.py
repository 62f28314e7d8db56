import json
from xml.etree import ElementTree

import pytest

import agrikern
from agrikern.models import storage
from agrikern.ops.max_pool import cpu as max_pool_cpu
from agrikern.runtime import native
from tests.support import run_python

ROWS = [[-1, 1, "Conv", [8, 3, 2]], [-1, 1, "MP", []], [[-1], 1, "Detect", ["nc", "anchors"]]]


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


def test_bench(command, tmp_path):
    status, out, _ = command(
        "bench norm_act/p5 --device cpu --seconds 0 --batch-size 2 --json r.json --chart r.png"
    )
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert status == 0
    assert "op/norm_act/p5" in out
    assert [(r["mode"], r["batch_size"]) for r in results] == [("inference", 2), ("training", 2)]
    assert {"eager", "channels_last", "accelerated", "frozen"} <= results[0]["milliseconds"].keys()
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify nothing", "no case matches 'nothing'"),
        ("verify --target sse", "--target must be one of baseline"),
        ("bench --json missing/r.json", "the folder missing does not exist"),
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
