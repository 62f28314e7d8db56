"""What Ghost's blocks and the cast of a model's weights would launch, counted without a card."""

from collections import Counter

import pytest
import torch

import agrikern
from agrikern import layers
from agrikern.ops.depthwise import gpu as depthwise
from agrikern.parity.rule import Setting, float_tensors
from agrikern.runtime import cuda_launch
from agrikern.testing.catalog import select

pytest.importorskip("triton")
from bench.dry_run import META, dry_run


def warm_launches(run, **options):
    for _ in range(2):
        with dry_run(**options) as launches:
            run()
    return launches


def names(launches):
    return Counter(launch.name.partition("<")[0] for launch in launches)


def of_pytorch(launches):
    return {launch.name for launch in launches if launch.variant is None}


def frozen_launches(name, batch):
    frozen = agrikern.freeze(agrikern.models.create(name).to(META), torch.float16)
    image = torch.empty(batch, 3, 640, 640, dtype=torch.float16, device=META)
    return warm_launches(lambda: frozen(image))


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize(("name", "most"), [("yolov5s-obstacle", 100), ("yolov5s", 70)])
def test_frozen_detector(name, most, batch):
    launches = frozen_launches(name, batch)
    assert len(launches) <= most
    assert of_pytorch(launches) == {"convolution"}
    assert "cast_tensors" not in names(launches)


def test_frozen_ghost_conv_copies_its_first_half_only_into_a_sum():
    stencils = [x.name for x in frozen_launches("yolov5s-obstacle", 1) if "depthwise" in x.name]
    copying = [name for name in stencils if name.endswith(f" {depthwise.Ending.GHOST.value}>")]
    modules = list(agrikern.models.create("yolov5s-obstacle").modules())
    bottlenecks = sum(isinstance(module, layers.GhostBottleneck) for module in modules)
    assert len(stencils) == sum(isinstance(module, layers.GhostConv) for module in modules)
    assert len(copying) == bottlenecks


@pytest.mark.parametrize("name", ["ghost-residual", "5x5-stride-2", "7x7-bias", "gated"])
def test_depthwise_ops_train_without_an_op_of_pytorch(name):
    (case,) = select([f"op/depthwise/{name}"])
    module, inputs = case.build()
    setting = Setting(META)
    module = setting.module(module)
    inputs = setting.inputs(inputs, channels_last=True)

    def step():
        y = module(*inputs)
        torch.autograd.grad(y, [*float_tensors(inputs), *module.parameters()], torch.empty_like(y))

    assert of_pytorch(warm_launches(step)) == set()


def test_live_weights_are_cast_in_one_launch_each_way():
    model = agrikern.models.create("yolov5s-obstacle").to(META)
    images = torch.empty(2, 3, 64, 64, device=META)

    def step():
        model.zero_grad()
        outputs = model(images)
        torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))

    counts = names(warm_launches(step, autocast=torch.float16))
    assert counts["cast_tensors"] == 2
    assert counts["_to_copy"] == 0


@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "depthwise_forward<Half, float, 4, 5, 1, 1, 2>",
        "depthwise_forward<float, float, 4, 7, 1, 0, 3>",
        "depthwise_forward<BFloat16, BFloat16, 4, 7, 2, 4, 1>",
        "depthwise_strided_gradient<float, 4, 7>",
        "depthwise_weight_gradient<float, 4, 7, 1, 1>",
        "depthwise_weight_gradient<Half, 4, 7, 2, 0>",
    ],
)
def test_the_widest_stencils_do_not_spill(name, capability, tmp_path):
    from tests.offline.check_compiled import spilled_bytes

    code, _ = cuda_launch.compile_kernel(cuda_launch.Kernel(depthwise.SOURCE, name), capability)
    assert spilled_bytes(code, tmp_path / "kernel.cubin") == 0
