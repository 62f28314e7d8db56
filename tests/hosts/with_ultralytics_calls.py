"""Run by test_ultralytics.py. A frozen YOLO object, and our layers as rows of its YAML."""

import os
import sys
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from ultralytics import YOLO

import agrikern
from tests.support import error, kernels_run, randomized

options = {"imgsz": 64, "device": "cpu", "verbose": False, "project": os.getcwd()}
image = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))

model = YOLO("yolov8n.yaml")
randomized(model.model)
frozen = agrikern.freeze(model)
expected = model.predict(image, **options)[0].boxes.data
rows = model.model.eval()(image)[0]
assert len(expected)
model.model.model[0].conv.weight.data.zero_()
for _ in range(2):
    with kernels_run() as ran:
        assert error(frozen.predict(image, **options)[0].boxes.data, expected) < 1e-4
    assert "anchor_free" in ran, ran
    assert "norm_act" not in ran, ran
assert error(frozen(image)[0], rows) < 1e-4
photo = (255 * image[0].permute(1, 2, 0)).byte().numpy()
assert len(frozen(photo, **options)[0].boxes)
with kernels_run() as ran:
    frozen.val(data=sys.argv[1], plots=False, workers=0, **options)
assert "anchor_free" in ran
assert model.predictor is not None
assert not agrikern.explain(model).accelerated
with pytest.raises(RuntimeError, match="cannot be trained"):
    frozen.train(data=sys.argv[1])
with pytest.raises(RuntimeError, match="without `dtype`"):
    agrikern.freeze(model, torch.bfloat16).predict(image)


class Twice(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x):
        return 2 * self.conv(x)


def build(backbone):
    config = {"nc": 2, "depth_multiple": 0.5, "width_multiple": 0.25, "backbone": backbone}
    config["head"] = [[[len(backbone) - 1], 1, "Detect", ["nc"]]]
    Path("rows.yaml").write_text(yaml.safe_dump(config))
    return YOLO("rows.yaml", task="detect")


agrikern.models.register("Twice", Twice)
agrikern.models.register_with_ultralytics()
model = build(
    [
        [-1, 1, "SimConv", [64, 3, 2]],
        [-1, 1, "Conv", [128, 3, 2]],
        [-1, 1, "CBAM", [128]],
        [-1, 4, "C3HB", [256]],
        [-1, 1, "Twice", [128]],
        [[1, -1], 1, "BiFPN_Add2", [64]],
        [[2, -1], 1, "BiFPN_Concat2", [1]],
        [-1, 1, "agrikern.SPPF", [256, 5]],
        [-1, 1, "C2f", [128]],
        [-1, 1, "ECA", [128]],
        [-1, 1, "CoordAtt", [128]],
    ]
)
layers = model.model.model
names = "SimConv Conv CBAM C3HB Twice BiFPN_Add2 BiFPN_Concat2 SPPF C2f ECA CoordAtt Detect"
assert [type(layer).__name__ for layer in layers] == names.split()
is_ours = [type(layer).__module__.startswith("agrikern.") for layer in layers]
assert is_ours == [True, False, True, True, False, True, True, True, False, True, True, False]
widths = []
hooks = [
    x.register_forward_hook(lambda *call: widths.append(call[2].shape[1])) for x in layers[:-1]
]
model.model(image)
assert widths == [16, 32, 32, 64, 32, 16, 48, 64, 32, 32, 32], widths
assert len(layers[3].m) == 2
with pytest.raises(agrikern.models.ModelError, match="row 1: CBAM keeps its input's 16 channels"):
    build([[-1, 1, "Conv", [64, 3, 2]], [-1, 1, "CBAM", [512]]])
print("all held")
