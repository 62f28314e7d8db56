import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import agrikern
from agrikern.models import Detector, ModelError, register, registry, storage
from tests.support import ROOT, error, kernels_run, randomized


class Gate(nn.Module):
    def __init__(self, channels, out_channels=None, repeats=1):
        super().__init__()
        self.arguments = channels, out_channels, repeats
        self.conv = nn.Conv2d(channels, out_channels or channels, 1)

    def forward(self, x):
        y = self.conv(x)
        return y * y.view(y.shape[0], -1).mean(1).sigmoid()[:, None, None, None]


@pytest.fixture(autouse=True)
def forget_blocks():
    yield
    registry.REGISTERED.clear()


def config(repeats=1, arguments=(64,)):
    return {
        "nc": 1,
        "width_multiple": 0.5,
        "anchors": [[3, 4]],
        "backbone": [[-1, 1, "Conv", [32, 3, 2]], [-1, repeats, "Gate", list(arguments)]],
        "head": [[[-1], 1, "Detect", ["nc", "anchors"]]],
    }


@pytest.mark.parametrize(
    ("takes", "repeats", "arguments", "expected"),
    [
        ("in_out", 1, [64], (16, 32, 1)),
        ("channels", 1, [32], (16, None, 1)),
        ("repeats", 3, [64], (16, 32, 3)),
        ("verbatim", 1, [16, 5], (16, 5, 1)),
    ],
)
def test_constructor_gets_its_widths(takes, repeats, arguments, expected):
    register("Gate", Gate, takes=takes)
    assert Detector(config(repeats, arguments)).model[1].arguments == expected


def test_checkpoint_loads_after_the_same_call(tmp_path):
    register("Gate", Gate)
    model = randomized(Detector(config())).eval()
    path = tmp_path / "model.safetensors"
    storage.write(path, storage.Stored(model, None, {}))
    image = torch.rand(2, 3, 16, 24)
    with torch.no_grad(), kernels_run() as ran:
        assert error(agrikern.load(path)(image), model(image)) == 0
    assert ran.count("conv") == 2 * 3
    registry.REGISTERED.clear()
    with pytest.raises(ModelError, match=r"row 1: unknown module 'Gate'.*register.*--import"):
        agrikern.load(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("CBAM", Gate), "another name"),
        (("my.Gate", Gate), "identifier"),
        (("Gate", Gate(4)), "subclass"),
        (("Gate", Gate, "widths"), "takes must be one of"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register(*arguments)


def test_import_option(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import agrikern, torch\nagrikern.models.register('Gate', torch.nn.Conv2d)"
    )
    (tmp_path / "model.yaml").write_text(json.dumps(config(arguments=[64, 1])))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def verify(module):
        command = ["--import", module, "verify", "model.yaml", "--target", "baseline"]
        return subprocess.run(
            [sys.executable, "-m", "agrikern", *command],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )

    done = verify("mine")
    assert done.returncode == 0, done.stdout + done.stderr
    done = verify("yours")
    assert (done.returncode, "found no 'yours'" in done.stderr) == (2, True)
