"""The hosts' own losses. AGRIKERN_YOLOV5 and AGRIKERN_YOLOV7 name copies without .git."""

import os

import pytest

from bench.offline import run_offline

COMPARE = """
import sys, torch, agrikern
from agrikern.detect.host_loss import replacing_host_loss
from agrikern.detect.losses import DEFAULTS
from tests.support import error, kernels_run
sys.path.insert(0, sys.argv[1])

def trial(label, classes=3, hyp={}, name="ComputeLoss", dtype=torch.float32, **options):
    model = agrikern.models.create("yolov5n", classes)
    model.hyp, model.gr = DEFAULTS | hyp, 1.0
    head = model.model[-1]
    head.na, head.nl, head.nc = 3, 3, classes
    levels = [torch.randn(2, 3, 256 // s, 320 // s, 5 + classes) for s in (8, 16, 32)]
    levels = [level.to(dtype).requires_grad_() for level in levels]
    labels = torch.randint(2, (30, 1)), torch.randint(classes, (30, 1))
    targets = torch.cat((*labels, torch.rand(30, 2), 0.5 * torch.rand(30, 2)), 1)
    images = [torch.empty(2, 3, 256, 320)] * name.endswith("OTA")
    loss = getattr(host, name)(model, **options)
    first = loss(levels, targets, *images)
    with kernels_run() as ran:
        second = loss(levels, targets, *images)
    assert error(second, first) < (1e-3 if options or dtype.itemsize == 2 else 1e-5)
    print(label, "is ours" if ran else "is theirs")

torch.manual_seed(0)
with replacing_host_loss(print):
    from utils import loss as host
    trial("stock")
    trial("one class", classes=1)
    trial("focal", hyp={"fl_gamma": 1.5, "label_smoothing": 0.1, "obj_pw": 1.3, "cls_pw": 0.7})
    trial("fp16", dtype=torch.float16)
    trial("autobalance", autobalance=True)
    if hasattr(host, "ComputeLossOTA"):
        trial("edited", name="ComputeLossOTA")
    else:
        host.ComputeLoss.sort_obj_iou = True
        trial("edited")
"""


@pytest.mark.parametrize("variable", ["AGRIKERN_YOLOV5", "AGRIKERN_YOLOV7"])
def test_stock_loss_is_replaced_and_no_other(variable, tmp_path):
    if variable not in os.environ:
        pytest.skip(f"needs a checkout in {variable}")
    printed = run_offline(tmp_path, "-c", COMPARE, os.environ[variable])
    for label in ("stock", "one class", "focal", "fp16"):
        assert f"{label} is ours" in printed, printed
    for label in ("autobalance", "edited"):
        assert f"{label} is theirs" in printed, printed
