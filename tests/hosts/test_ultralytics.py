import json
import sys
from pathlib import Path

import pytest
import torch

from agrikern.models import ModelError, ultralytics_checkpoint
from bench.offline import run_offline
from tests.orchard import write_dataset

HERE = Path(__file__).parent

# Two workers on the CPU, started by the command that ultralytics' trainer would run.
WORKERS = """
import pathlib, subprocess, types
from ultralytics.engine import trainer
from ultralytics.utils import dist

pathlib.Path("worker.py").write_text('''
import os, sys, torch
from ultralytics.nn.modules import C2f
from tests.support import kernels_run
block = C2f(8, 8)
with kernels_run() as ran:
    block(torch.rand(2, 8, 6, 6))
sys.stdout.write(f"rank {os.environ['RANK']}: {'conv' in ran} {'my_blocks' in sys.modules}\\\\n")
''')
dist.generate_ddp_file = lambda _: "worker.py"
command, _ = trainer.generate_ddp_command(types.SimpleNamespace(resume=True, world_size=2))
subprocess.run(command, check=True)
"""


def test_accelerate_carries_into_train_val_and_predict(tmp_path):
    data = write_dataset(tmp_path / "data")
    assert "all held" in run_offline(tmp_path, HERE / "with_ultralytics.py", data)


def test_heads(tmp_path):
    assert "all held" in run_offline(tmp_path, HERE / "with_ultralytics_heads.py")


def test_frozen_object_and_yaml_rows(tmp_path):
    data = write_dataset(tmp_path / "data")
    assert "all held" in run_offline(tmp_path, HERE / "with_ultralytics_calls.py", data)


def test_yolo_command_trains_and_its_checkpoint_is_checked_and_timed(tmp_path):
    (tmp_path / "my_blocks.py").write_text(
        "import agrikern; agrikern.models.register_with_ultralytics()"
    )
    config = {
        "nc": 2,
        "end2end": True,
        "reg_max": 1,
        "backbone": [[-1, 1, "Conv", [16, 3, 2]]] * 3 + [[-1, 1, "SimAM", []]],
        "head": [[[3], 1, "Detect", ["nc"]]],
    }
    (tmp_path / "tiny.yaml").write_text(json.dumps(config))
    printed = run_offline(
        tmp_path,
        *("-m", "agrikern", "--import", "my_blocks", "run", "yolo", "detect", "train"),
        *("model=tiny.yaml", f"data={write_dataset(tmp_path / 'data')}", f"project={tmp_path}"),
        *("epochs=1", "imgsz=64", "batch=8", "workers=0", "device=cpu", "amp=False", "plots=False"),
    )
    assert "agrikern: " in printed
    assert "no model" not in printed
    checkpoint = tmp_path / "train/weights/last.pt"
    printed = run_offline(tmp_path, "-m", "agrikern", "bench", checkpoint, "--seconds", "0")
    assert printed.count("Parity of model/") == 2


def test_run_reaches_ddp_workers(tmp_path):
    (tmp_path / "my_blocks.py").touch()
    (tmp_path / "launch.py").write_text(WORKERS)
    arguments = "-m", "agrikern", "--import", "my_blocks.py", "run", "launch.py"
    printed = run_offline(tmp_path, *arguments)
    assert "rank 0: True True" in printed
    assert "rank 1: True True" in printed


def test_checkpoint_cannot_import_a_module(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("from torch import nn\nclass Block(nn.Module): pass")
    monkeypatch.syspath_prepend(tmp_path)
    import planted

    torch.save(planted.Block(), tmp_path / "block.pt")
    del sys.modules["planted"]
    saved = ultralytics_checkpoint.saved_model(tmp_path / "block.pt")
    with pytest.raises(ModelError, match=r"planted\.Block.*--import"):
        ultralytics_checkpoint.revived(saved, done={})
    assert "planted" not in sys.modules
