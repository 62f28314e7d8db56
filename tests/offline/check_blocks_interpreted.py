"""The blocks as programs run them, with the kernels on their weights, in Triton's interpreter."""

from functools import partial

import pytest
import torch
from torch import nn

import agrikern
from agrikern import layers
from agrikern.parity import first_use
from agrikern.parity.case import Case
from agrikern.testing.catalog import select
from tests.offline import emulation
from tests.offline.interpreter import _quick_interpreter  # noqa: F401
from tests.support import channels_last, error, randomized

CASES = [
    *select(["layer/bifpn-junction"]),
    Case("layer/criss-cross-padded", partial(layers.CrissCrossAttention, 24), [(1, 24, 3, 4)]),
]


@pytest.mark.parametrize("check", emulation.checks(CASES, [torch.float16]))
def test_parity(check, monkeypatch):
    emulation.assert_passes(check, monkeypatch)


@pytest.mark.parametrize(
    "make",
    [
        partial(layers.CBAM, 16, reduction=4),
        partial(layers.ECA, 16),
        partial(layers.CoordAtt, 16),
        partial(layers.CrissCrossAttention, 16),
        partial(layers.SAC, 16, 16, 5, 2, 2),
    ],
    ids=["cbam", "eca", "coord-att", "criss-cross", "sac"],
)
def test_channels_last_weights_and_maps_that_are_slices(make, monkeypatch):
    """The gradient's stride is odd, where the plan saw only multiples of 8."""
    monkeypatch.setattr(first_use, "passed", lambda *_: True)
    block: nn.Module = randomized(make()).to(memory_format=torch.channels_last)
    x = channels_last(torch.randn(1, 24, 5, 4))[:, 8:].requires_grad_()
    upstream = channels_last(torch.randn(1, 19, *block(x).shape[2:]))[:, 3:]
    leaves = [x, *(p for p in block.parameters() if p.requires_grad)]

    def gradients(backend):
        with agrikern.use_backend(backend):
            grads = torch.autograd.grad(block(x), leaves, upstream)
        return torch.cat([grad.flatten() for grad in grads])

    assert error(gradients("gpu"), gradients("reference")) < 1e-5
