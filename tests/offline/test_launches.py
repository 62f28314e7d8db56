"""How many launches YOLOv5s takes at 640², in half precision, counted without a card."""

from collections import Counter

import pytest
import torch

import agrikern

pytest.importorskip("triton")
from bench.dry_run import META, dry_run

CUDNN = ("convolution", "convolution_backward")


def warm_launches(run, **options):
    with dry_run(**options):
        run()
    with dry_run(**options) as launches:
        run()
    return launches


def test_frozen_yolov5s():
    frozen = agrikern.freeze(agrikern.models.create("yolov5s").to(META), torch.float16)
    image = torch.empty(1, 3, 640, 640, dtype=torch.float16, device=META)
    launches = warm_launches(lambda: frozen(image))
    assert len(launches) <= 70
    assert {launch.name for launch in launches if launch.variant is None} == {"convolution"}


def test_training_step_of_yolov5s():
    model = agrikern.models.create("yolov5s").to(META)
    images = torch.empty(16, 3, 640, 640, device=META)

    def step():
        model.zero_grad()
        outputs = model(images)
        assert all(y.dtype is torch.float16 for y in outputs)
        torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))

    launches = warm_launches(step, autocast=torch.float16)
    pytorch = Counter(launch.name for launch in launches if launch.variant is None)
    assert all(weight.grad is not None for weight in model.parameters())
    assert len(launches) <= 650
    assert sum(count for name, count in pytorch.items() if name not in CUDNN) <= 50, pytorch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_conv_block_trains_without_an_op_of_pytorch(dtype):
    block = agrikern.layers.Conv(24, 40).to(META, dtype)
    x = torch.empty(2, 24, 9, 9, dtype=dtype, device=META)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()

    def step():
        y = block(x)
        torch.autograd.grad(y, [x, *block.parameters()], torch.empty_like(y))

    assert [launch.name for launch in warm_launches(step)] == [
        "conv_kernel",
        "table_kernel",
        "forward_kernel",
        "gradient_sums_kernel",
        "coefficients_kernel",
        "backward_kernel",
        "conv_kernel",
        "weight_gradient_kernel",
        "sum_rows_kernel",
    ]


@pytest.mark.parametrize(
    ("batch", "channels", "trains", "expected"),
    [
        (32, 64, False, ["conv_kernel"]),
        (1, 128, False, ["conv_kernel"]),
        (32, 128, False, ["convolution", "forward_kernel"]),
        (1, 256, False, ["convolution", "forward_kernel"]),
        (1, 20, False, ["convolution", "forward_kernel"]),
        (1, 64, True, ["convolution", "forward_kernel"]),
    ],
)
def test_cudnn_keeps_wide_3x3_convs_and_those_in_training(batch, channels, trains, expected):
    x, weight = (
        torch.empty(shape, dtype=torch.float16, device=META, memory_format=torch.channels_last)
        for shape in ((batch, channels, 40, 40), (channels, channels, 3, 3))
    )
    weight.requires_grad_(trains)
    launches = warm_launches(lambda: agrikern.ops.conv_bn_act(x, weight, activation="silu"))
    assert [launch.name for launch in launches] == expected
