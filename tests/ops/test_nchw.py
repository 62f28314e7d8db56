"""On the CPU, the light gates read NCHW as it is."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import agrikern
from agrikern import layers, ops
from agrikern.ops import layout
from agrikern.parity import rule
from agrikern.runtime import native
from tests.ops.test_properties import quick
from tests.support import error, kernels_run, randomized, use_threads

# Each one's layer for a number of channels, its op, and a mode in which nothing is converted.
GATES = [
    (layers.ECA, "eca", "inference"),
    (layers.ECA, "eca", "training"),
    (lambda channels: layers.CoordAtt(channels, channels), "coordinate", "inference"),
    (layers.NAM, "nam_gate", "inference"),
    (lambda _: layers.SimAM(), "simam_gate", "inference"),
]
each_gate = pytest.mark.parametrize(
    ("make", "op", "mode"), GATES, ids=[f"{op}-{mode}" for _, op, mode in GATES]
)
shapes = st.tuples(st.integers(1, 3), st.integers(2, 70), st.integers(1, 9), st.integers(2, 37))


def check_gate(make, op, mode, shape, dtype=torch.float32):
    block = randomized(make(shape[1]))
    x = torch.randn(shape)
    setting = rule.Setting(dtype=dtype, mode=mode)
    verdict = rule.check(block, [x], setting, freeze=agrikern.freeze)
    assert verdict.passed, verdict.worst
    with patch.object(layout, "_transpose", None), kernels_run() as ran, setting.forward_pass():
        y = setting.module(block)(*setting.inputs([x], channels_last=False))
        if mode == "training":
            y.backward(torch.randn_like(y))
    assert op in ran
    assert y.is_contiguous()


@each_gate
@quick(8)
@given(shapes, st.sampled_from(native.levels()))
def test_any_shape_on_any_level(make, op, mode, shape, level):
    with native.use_level(level):
        check_gate(make, op, mode, shape)


@each_gate
def test_bfloat16(make, op, mode):
    check_gate(make, op, mode, (2, 40, 9, 11), torch.bfloat16)


@each_gate
@pytest.mark.parametrize("shape", [(1, 70, 37, 41), (2, 3, 300, 301)], ids=str)
def test_threads_share_the_planes_of_one_image(make, op, mode, shape):
    with use_threads(5):
        check_gate(make, op, mode, shape)


def test_simam_keeps_the_variance_of_a_large_plane_with_a_large_mean():
    x = torch.randn(1, 2, 700, 700) + 100
    assert error(ops.simam(x), ops.simam(x.double())) < 1e-5


def test_eca_gives_the_weight_its_gradient_where_the_input_needs_none():
    x = torch.randn(2, 8, 5, 6)
    weight = torch.randn(1, 1, 3, requires_grad=True)
    found, expected = (
        torch.autograd.grad(ops.efficient_channel_attention(*pair).square().sum(), weight)
        for pair in ((x, weight), (x.double(), weight.double()))
    )
    assert error(found, expected) < 1e-5
