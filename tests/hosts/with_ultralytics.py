"""Run by test_ultralytics.py, since importing ultralytics changes the process."""

import os
import subprocess
import sys

import torch
from ultralytics import YOLO
from ultralytics.nn.modules import CBAM, C2f, C3k2

import agrikern
from tests.support import error, kernels_run, randomized

for block, kind in (
    (C2f(16, 24, 2, True), "graph"),
    (C3k2(16, 32, 2, True), "graph"),
    (CBAM(16), "cbam"),
):
    report = agrikern.explain(agrikern.accelerate(block))
    assert (report.accelerated[""], report.skipped) == (kind, {}), report
    agrikern.testing.assert_parity(block, torch.rand(2, 16, 9, 7))

data, losses, options = (
    sys.argv[1],
    [],
    {"imgsz": 64, "device": "cpu", "plots": False, "workers": 0},
)
for accelerated in (False, True):
    torch.manual_seed(0)
    model, steps = YOLO("yolo11n.yaml"), []
    model.add_callback(
        "on_train_batch_end", lambda trainer, steps=steps: steps.append(trainer.loss.detach())
    )
    if accelerated:
        agrikern.accelerate(model)
    with kernels_run() as ran:
        model.train(
            data=data,
            epochs=1,
            batch=8,
            amp=False,
            pretrained=False,
            project=os.getcwd(),
            **options,
        )
    assert (ran.count("norm_act") > 100) == accelerated
    losses.append(torch.stack(steps))
assert error(*losses) < 1e-3, losses

for call in (
    lambda: model.val(data=data, **options),
    lambda: model.predict(torch.rand(1, 3, 64, 96)),
):
    with kernels_run() as ran:
        call()
    assert ran.count("conv") > 50

check = f"""import sys; sys.modules["agrikern"] = None
import torch, ultralytics
ultralytics.YOLO({str(model.trainer.last)!r}).predict(torch.rand(1, 3, 64, 64))"""
safe = {name: value for name, value in os.environ.items() if "WEIGHTS_ONLY" not in name}
subprocess.run([sys.executable, "-c", check], env=safe | {"ULTRALYTICS_SAFE_LOAD": "1"}, check=True)

# A predictor that was made before the swap holds its own copy of the network.
model, image = YOLO("yolov8n.yaml"), torch.rand(1, 3, 64, 96)
randomized(model.model.model[:-1])
for change, fused in ((lambda m: m, False), (agrikern.accelerate, True), (agrikern.restore, False)):
    with kernels_run() as ran:
        change(model).predict(image)
    assert bool(ran) == fused
assert agrikern.explain(agrikern.accelerate(model), image).kernels["model.model.0"]
agrikern.testing.assert_parity(model, torch.rand(2, 3, 64, 96))
print("all held")
