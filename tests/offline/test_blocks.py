"""What a training step of each attention or fusion block would launch, counted without a card."""

from unittest.mock import patch

import pytest
import torch

from agrikern.parity.rule import Setting, float_tensors
from agrikern.testing.catalog import select

pytest.importorskip("triton")
from bench.dry_run import META, dry_run

CUDNN = ["convolution"] * 3 + ["convolution_backward"] * 2
# The most launches, and those among them that may be PyTorch's.
BUDGETS = {
    "cbam": (15, []),
    "eca": (7, []),
    "coord-att": (18, []),
    "bifpn-junction": (20, []),
    "criss-cross": (17, ["add"]),  # autograd's, of the input's two gradients
    "sac": (50, CUDNN),
}


def training_launches(case, dtype, channels_last_weights):
    """Of a warm forward and backward pass, with fp32 weights, as under autocast."""
    module, inputs = case.build(16)
    module = Setting(META).module(module)
    if channels_last_weights:
        module.to(memory_format=torch.channels_last)
    inputs = Setting(META, dtype).inputs(inputs, channels_last=True)
    leaves = [*float_tensors(inputs), *(p for p in module.parameters() if p.requires_grad)]
    # Meta tensors have no autocast of their own.
    autocast = None if dtype is torch.float32 else dtype
    with patch("agrikern.runtime.maps.autocast_dtype", lambda _: autocast):
        for _ in range(2):
            with dry_run(module) as launches:
                y = module(*inputs)
                grads = torch.autograd.grad(y, leaves, torch.empty_like(y))
    # Autograd would copy a gradient that is not laid out as its parameter is.
    for leaf, grad in zip(leaves, grads, strict=True):
        if isinstance(leaf, torch.nn.Parameter):
            strides = zip(leaf.shape, leaf.stride(), grad.stride(), strict=True)
            assert all(size == 1 or wanted == found for size, wanted, found in strides)
    return launches


@pytest.mark.parametrize("channels_last_weights", [False, True], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("block", BUDGETS)
def test_a_training_step_keeps_its_budget_and_has_no_glue(block, dtype, channels_last_weights):
    (case,) = select([f"layer/{block}-p4"], timed=True)
    launches = training_launches(case, dtype, channels_last_weights)
    most, of_pytorch = BUDGETS[block]
    assert sorted(launch.name for launch in launches if not launch.grid) == of_pytorch
    assert len(launches) <= most
