"""What the GPU paths would launch, move and compile, counted without a card."""

import copy
import json
import math
from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_map_only

import agrikern
from agrikern.detect import ComputeLoss
from agrikern.ops.dispatch import OPS
from agrikern.parity.rule import Setting, float_tensors
from agrikern.testing.catalog import select
from tests.support import ROOT

pytest.importorskip("triton")
from bench.dry_run import META, dry_run
from bench.traffic import traffic

RECORDED = json.loads((ROOT / "bench/results/traffic.json").read_text())["results"]


@pytest.mark.parametrize("recorded", RECORDED, ids=lambda row: f"{row['case']}-{row['mode']}")
def test_no_more_launches_or_bytes_than_recorded(recorded):
    case = next(case for case in select(timed=True) if case.name == recorded["case"])
    counts = traffic(case, recorded["mode"], sides=["ours"])
    for key, count in counts.items():
        assert count <= 1.03 * recorded[key]


def training_step(model, batch, size, boxes):
    model.loss = getattr(model, "loss", None) or ComputeLoss(model)
    outputs = model(torch.empty(batch, 3, *size, device=META))
    model.loss(outputs, torch.empty(boxes, 6, device=META))[0].backward()


@pytest.mark.parametrize(
    "name", ["yolov5s-obstacle", "yolov5s-leaf", "yolov5s-flower", "yolov7-wheat"]
)
def test_a_training_step_waits_for_nothing_and_copies_nothing_from_the_host(name):
    model = agrikern.models.create(name).to(META)
    with dry_run():
        training_step(model, 2, (64, 96), 7)
    with dry_run() as launches, patch("torch.tensor", side_effect=AssertionError):
        training_step(model, 2, (64, 96), 7)
    assert {"box_loss_kernel", "focal_kernel", "backward_kernel"} <= {
        launch.name for launch in launches
    }


@pytest.mark.parametrize("name", ["yolov5s-obstacle", "yolov5s-flower"])
def test_sizes_batches_and_box_counts_compile_a_bounded_number_of_kernels(name):
    model, variants = agrikern.models.create(name).to(META), []
    for index, side in enumerate(range(320, 961, 32)):
        with dry_run(count_pytorch=False) as launches:
            training_step(
                model.train(),
                (16, 7, 1)[index % 3],
                (side, 1280 - side),
                (1, 16, 500, 33)[index % 4],
            )
        variants.append({launch.variant for launch in launches})
    # Some kernels have a second tile for small maps, which each width of layer may meet.
    assert len(set().union(*variants)) <= 2 * len(variants[0])
    assert set().union(*variants[12:]) <= set().union(*variants[:12])


def first_case_at(op, shapes):
    case = op.cases[0]
    module, inputs = case.build(1)
    inputs = tree_map_only(
        torch.Tensor,
        lambda x: (
            torch.empty(shapes(x.shape), device=META)
            .contiguous(memory_format=torch.channels_last)
            .requires_grad_(case.trainable)
        ),
        inputs,
    )
    with dry_run(count_pytorch=False) as launches:
        outputs = float_tensors(copy.deepcopy(module).to(META)(*inputs))
        if case.trainable:
            torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))
    return launches


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
@pytest.mark.parametrize(
    "shapes",
    [lambda s: (70_000, *s[1:]), lambda s: (129, *s[1:3], 16_384 * s[3])],
    ids=["images", "pixels"],
)
def test_grids_stay_within_cudas_limits(op, shapes):
    for launch in first_case_at(op, shapes):
        assert 0 < launch.grid[0] < 2**31, launch.name
        assert all(0 < blocks <= 65_535 for blocks in launch.grid[1:]), launch.name


@pytest.mark.parametrize(
    "name", ["ghost", "cbam", "criss-cross", "bifpn-junction", "c3", "sppf", "nam"]
)
def test_kernels_that_write_a_map_fill_an_h100_at_p5_and_batch_1(name):
    case = next(case for case in select(timed=True) if case.name == f"layer/{name}-p5")
    setting, (module, inputs) = Setting(META, torch.float16, "inference"), case.build(1)
    frozen, inputs = agrikern.freeze(setting.module(module)), setting.inputs(inputs, True)
    with dry_run(count_pytorch=False) as launches:
        frozen(*inputs)
    # CBAM's others write a vector or a plane. The stencil has work for 100 warps only.
    # The conv's tiles were timed: more and smaller ones were no faster.
    least = {
        "conv_kernel": 100,
        "pool_kernel": 100,
        "hidden_kernel": 16,
        "mlp_kernel": 16,
        "planes_kernel": 25,
        "logits_kernel": 13,
        "depthwise_forward": 100,
    }
    assert launches
    for launch in launches:
        assert math.prod(launch.grid) >= least.get(launch.name.partition("<")[0], 132), launch
