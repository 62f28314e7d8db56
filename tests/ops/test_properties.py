"""Every op on drawn shapes, strides, dtypes and options, with NaN around inputs and outputs."""

import importlib
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_map_only

from agrikern import ops
from agrikern.ops.activation import KINDS
from agrikern.ops.dispatch import OPS
from agrikern.parity import rule
from agrikern.runtime import native
from tests.ops.test_strides import VIEWS
from tests.support import channels_last, kernels_run

GUARD = 64  # elements on each side of an output
WIDTHS = (1, 7, 15, 17)
widths = st.sampled_from([*WIDTHS, 3, 16, 24, 33, 64, 70])
activations = st.sampled_from([*KINDS, None, ops.Activation("leaky_relu", 0.2)])
flags, strides = st.booleans(), st.integers(1, 2)


def half_sized(shape):
    return (*shape[:2], shape[2] // 2, shape[3] // 2)


# For each op: the arguments of its `case` after the name, from a way to draw and a map's shape.
ARGUMENTS = {
    "norm_act": lambda d, s: ((s, d(activations), d(flags)), {}),
    "conv": lambda d, s: (
        ([s, half_sized(s)], d(widths), (1, 1), d(activations))
        if d(flags)
        else ([s], d(widths), d(st.sampled_from([(1, 1), (3, 3), (2, 5)])), d(activations)),
        {"bias": d(flags), "norm": d(flags), "residual": d(flags)},
    ),
    "depthwise": lambda d, s: (
        (s, d(st.sampled_from([3, 5, 7])), d(activations)),
        {"residual": d(flags), **({"keep_input": True} if d(flags) else {"stride": d(strides)})},
    ),
    "pyramid": lambda d, s: (
        (s, tuple(d(st.lists(st.sampled_from([1, 3, 5, 13]), min_size=1, max_size=3))), d(flags)),
        {},
    ),
    "max_pool": lambda _, s: ((s,), {}),
    "decode": lambda d, s: ((s[0], d(st.integers(1, 4)), s[1], [s[2:], half_sized(s)[2:]]), {}),
    "anchor_free": lambda d, s: (
        (s[0], d(st.sampled_from([1, 5, 16])), s[1], [s[2:], half_sized(s)[2:]]),
        {"task": d(st.sampled_from(["centres", "corners", "masks", "pose", "points", "rotated"]))},
    ),
    "gates": lambda d, s: (
        (s, d(st.sampled_from([None, 5, 16])), d(st.sampled_from([None, 1, 3, 7]))),
        {name: d(flags) for name in ("biases", "max_first", "with_max", "share_ties")},
    ),
    "eca": lambda d, s: ((s, d(st.sampled_from([1, 3, 5, 9])), d(flags)), {}),
    "coordinate": lambda d, s: (
        (s, d(st.sampled_from([5, 8, 17])), d(activations)),
        {"biases": d(flags), "norm": d(flags)},
    ),
    "criss_cross": lambda d, s: ((s, d(st.integers(1, 9)), d(flags)), {}),
    "bifpn": lambda d, s: (
        (
            [s, *d(st.lists(st.sampled_from([s, half_sized(s)]), min_size=1, max_size=4))],
            d(st.sampled_from(["none", "silu", "softmax"])),
            d(activations),
        ),
        {},
    ),
    "atrous": lambda d, s: ((s, d(widths), d(strides)), {"norm": d(flags)}),
    "nam_gate": lambda d, s: ((s, d(st.sampled_from([1, s[1]]))), {}),
    "simam_gate": lambda d, s: ((s, d(st.sampled_from([1e-4, 0.5]))), {}),
    "encoding": lambda d, s: ((s, d(st.sampled_from([2, 9, 64]))), {}),
    "box_loss": lambda d, s: (
        ((s[0], 4, *s[2:]), d(st.sampled_from([ops.ciou_loss, ops.siou_loss]))),
        {},
    ),
    "focal": lambda d, s: (
        (s,),
        {"gamma": d(st.sampled_from([0.0, 0.5, 2.0])), "alpha": d(st.sampled_from([None, 0.25]))},
    ),
}


def between_nans(x):
    """A channel slice whose neighbours would poison any sum that they entered."""
    edge = torch.full_like(x[:, :1], torch.nan)
    return channels_last(torch.cat((edge, x, edge, edge), 1))[:, 1:-2]


class Viewed(nn.Module):
    def __init__(self, module, view):
        super().__init__()
        self.module, self.view = module, view

    def forward(self, *inputs):
        return self.module(*tree_map_only(torch.Tensor, self.view, inputs))


def check(op, draw, channels, view, dtype):
    shape = (
        draw(st.integers(2, 3)),
        channels,
        2 * draw(st.integers(2, 6)),
        2 * draw(st.integers(2, 9)),
    )
    if op not in ("conv", "bifpn"):  # those two may upsample a half-sized map
        shape = (*shape[:2], shape[2] + draw(flags), shape[3] + draw(flags))
    arguments, options = ARGUMENTS[op](draw, shape)
    case = importlib.import_module(f"agrikern.ops.{op}.cases").case("drawn", *arguments, **options)
    module, inputs = case.build()
    buffers = []

    def guarded(size, stride, **kind):
        buffers.append(torch.full((torch.Size(size).numel() + 2 * GUARD,), torch.nan, **kind))
        return torch.empty(0, **kind).set_(buffers[-1].untyped_storage(), GUARD, size, stride)

    trains = case.trainable and dtype is torch.float32
    with patch.object(torch, "empty_strided", guarded), kernels_run() as ran:
        verdict = rule.check(
            Viewed(module, view),
            inputs,
            rule.Setting(dtype=dtype, mode="training" if trains else "inference"),
            calls=1,
        )
    assert verdict.passed, str(verdict.worst)
    assert all(x[:GUARD].isnan().all() and x[-GUARD:].isnan().all() for x in buffers)
    return ran


def quick(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.parametrize("op", OPS)
@quick(20)
@given(
    st.data(),
    widths,
    st.sampled_from([between_nans, *VIEWS.values()]),
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16]),
)
def test_drawn_cases(op, data, channels, view, dtype):
    with native.use_level(data.draw(st.sampled_from(native.levels()))):
        check(op, data.draw, channels, view, dtype)


@pytest.mark.parametrize("op", OPS)
@quick(1)
@given(st.data())
def test_every_level_on_widths_around_a_vector(op, data):
    for level in native.levels():
        with native.use_level(level):
            assert all(
                op in check(op, data.draw, channels, between_nans, torch.float32)
                for channels in WIDTHS
            )
