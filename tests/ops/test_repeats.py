"""A layer's later calls skip the checks, and no caller can tell."""

import copy

import pytest
import torch

import agrikern
from agrikern import layers
from tests.support import channels_last, error, kernels_run, randomized


def train_once(block, x):
    y = block(x)
    leaves = [t for t in (x, *block.parameters()) if t.requires_grad]
    grads = torch.autograd.grad(y.float().square().sum(), leaves) if leaves else ()
    return y, grads, [b.clone() for b in block.buffers() if b.is_floating_point()]


def test_training_skips_the_checks(monkeypatch):
    block, x = layers.C3(8, 8), torch.randn(2, 8, 5, 5)
    block(x)
    monkeypatch.setattr(agrikern.ops.conv, "_check", lambda *_: 1 / 0)
    block(x).sum().backward()
    assert block.cv1.bn.num_batches_tracked == 2


CHANGES = {
    "none": lambda *_: None,
    "weights": lambda block, _: [p.data.mul_(-1.5) for p in block.parameters()],
    "rebound": lambda block, _: [setattr(p, "data", p.data + 1) for p in block.parameters()],
    "momentum": lambda block, _: setattr(block.cv1.bn, "momentum", None),
    "eval": lambda block, _: block.eval(),
    "frozen": lambda block, _: block.requires_grad_(False),
    "input": lambda _, x: x.requires_grad_(),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_training_equals_the_checked_calls(change, autocast):
    block = randomized(layers.C3(8, 8))
    twin, x = copy.deepcopy(block), channels_last(torch.randn(2, 8, 5, 5))
    for step in range(4):
        if step == 2:
            change(block, x), change(twin, x)
        with torch.autocast("cpu", enabled=autocast and step > 0):
            with kernels_run():  # while kernels are listed, every call is checked
                expected = train_once(twin, x)
            assert error(train_once(block, x), expected) == 0


def test_gradient_reaches_a_layer_that_was_frozen_for_a_while():
    block, x = (
        layers.Conv(8, 8).eval().requires_grad_(False),
        channels_last(torch.randn(2, 8, 5, 5)),
    )
    assert not any(block(x).requires_grad for _ in range(2))
    block.requires_grad_()(x).sum().backward()
    assert all(p.grad.any() for p in block.parameters())


@pytest.mark.parametrize("make", [layers.Conv, layers.GhostConv])
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_bfloat16_reads_live_weights(make, autocast):
    block = randomized(make(8, 8)).eval().to(torch.float32 if autocast else torch.bfloat16)
    x = channels_last(torch.randn(2, 8, 5, 5).bfloat16())
    with torch.autocast("cpu", enabled=autocast):
        before = block(x)
        for parameter in block.parameters():
            parameter.data.neg_()
        after = block(x)
        with kernels_run():
            assert error(after, block(x)) == 0 < error(after, before)
