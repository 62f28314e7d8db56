"""The hosts' own scripts. AGRIKERN_YOLOV5 and AGRIKERN_YOLOV7 name copies without .git."""

import os
from pathlib import Path

import pytest
import torch

import agrikern
from bench.host_scripts import Host
from bench.offline import run_offline
from tests.orchard import write_dataset


# The ids go into the folder's name, which YOLOv7 turns to lower case.
@pytest.fixture(params=["AGRIKERN_YOLOV5", "AGRIKERN_YOLOV7"], ids=["yolov5", "yolov7"])
def host(request, tmp_path):
    if request.param not in os.environ:
        pytest.skip(f"needs a checkout in {request.param}")
    # OTA matches by prediction, so on so few boxes one rounding can move the next loss by 3%.
    return Host(
        Path(os.environ[request.param]), tmp_path, write_dataset(tmp_path / "data"), ota=False
    )


def test_scripts_run_unedited(host):
    host.run("train", accelerated=False)
    for job in ("train", "val", "detect"):
        printed, kernels = host.run(job, accelerated=True)
        assert kernels > 50
        assert printed.count(" accelerated (") == 1
    assert host.losses("fast") == pytest.approx(host.losses("plain"), rel=2e-3)
    saved = host.folder / "fast/weights/last.pt"
    assert not [
        name
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(saved)
        if "agrikern" in name
    ]
    assert agrikern.load(saved).nc == 2

    host.run("export", accelerated=True)
    assert all(
        len(list(host.folder.glob(f"plain/weights/last.{kind}*")))
        for kind in ("onnx", "torchscript")
    )


TRAIN_WITH_EXTRAS = """
import runpy, sys, torch, agrikern
sys.argv = sys.argv[1:]
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
from models import yolo
from torch.optim.optimizer import register_optimizer_step_pre_hook
L, build, models = agrikern.layers, yolo.Model.__init__, []
extras = [L.BiFPN_Add2(8, 8), L.CrissCrossAttention(8), L.HorBlock(16),
          L.MHSA(8, position="relative"),
          L.SAConv2d(8, 8, 3), L.EVCBlock(8)]

def with_extras(self, *args, **kwargs):
    build(self, *args, **kwargs)
    self.extras = torch.nn.ModuleList(extras)
    models.append(self)

def check(optimizer, *_):
    model = models[0]
    held = [id(p) for group in optimizer.param_groups for p in group["params"]]
    decayed = {id(p) for g in optimizer.param_groups if g["weight_decay"] for p in g["params"]}
    missed = [name for name, p in model.named_parameters() if id(p) not in held]
    assert len(held) == len(set(held))
    norms = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    assert not decayed & {id(norm.weight) for norm in norms}
    from agrikern.swap.hosts.yolov7 import untrained_by_yolov7
    told = untrained_by_yolov7(model) if agrikern.explain(model).notes else []
    assert missed == told, (missed, told)
    print("missed:", len(missed))
    sys.exit()

yolo.Model.__init__ = with_extras
register_optimizer_step_pre_hook(check)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_explain_names_what_the_hosts_optimiser_misses(host):
    printed = run_offline(host.folder, "-c", TRAIN_WITH_EXTRAS, *host.arguments("train", "extras"))
    assert f"missed: {11 if host.is_v7 else 0}" in printed
