"""A later call runs the plan of the first, and no caller can tell."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from torch.utils._pytree import tree_map_only

import agrikern
from agrikern import layers
from agrikern.models.cases import CHECKED
from agrikern.ops.conv import Conv
from agrikern.program import guard
from agrikern.testing.catalog import select
from tests.support import channels_last, error, randomized


def train_once(block, x):
    y = block(x)
    leaves = [t for t in (x, *block.parameters()) if t.requires_grad]
    grads = torch.autograd.grad(y.float().square().sum(), leaves) if leaves else ()
    return y, grads, [b.clone() for b in block.buffers() if b.is_floating_point()]


def test_training_skips_the_checks(monkeypatch):
    block, x = layers.C3(8, 8), torch.randn(2, 8, 5, 5)
    block(x)
    monkeypatch.setattr(Conv, "check", lambda _: 1 / 0)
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
def test_training_equals_a_first_call(change, autocast):
    block = randomized(layers.C3(8, 8))
    twin, x = copy.deepcopy(block), channels_last(torch.randn(2, 8, 5, 5))
    for step in range(4):
        if step == 2:
            change(block, x), change(twin, x)
        with torch.autocast("cpu", enabled=autocast and step > 0):
            twin = copy.deepcopy(twin)  # a copy has no plans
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
        assert error(after, copy.deepcopy(block)(x)) == 0 < error(after, before)


def python_calls(run):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        run()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("name", CHECKED)
def test_detectors_are_wholly_fused_and_make_few_python_calls(name):
    model = agrikern.models.create(name)
    plain = agrikern.restore(copy.deepcopy(model))
    frozen = agrikern.freeze(model)
    x = torch.rand(2, 3, 96, 96)
    model(x)
    frozen(x)
    assert python_calls(lambda: model(x)) <= python_calls(lambda: plain(x))
    plain.eval()
    assert python_calls(lambda: frozen(x)) <= 0.3 * python_calls(lambda: plain(x))
    assert not agrikern.explain(model).skipped
    assert not agrikern.explain(frozen).skipped


@pytest.mark.parametrize("case", select(["layer/"]), ids=lambda case: case.name)
@pytest.mark.parametrize("training", [False, True])
def test_plans_keep_no_map_alive(case, training):
    module, inputs = case.build()
    with torch.set_grad_enabled(training):
        module.train(training)(*inputs)
        larger = tree_map_only(torch.Tensor, lambda x: x.repeat(64, 1, 1, 1), inputs)
        module(*larger)  # grows the kernels' scratch
        larger = tree_map_only(torch.Tensor, lambda x: x[1:], larger)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            module(*tree_map_only(torch.Tensor, torch.clone, larger))
    kept = sum(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]")
    assert kept < 2000  # SAC's pooling matrices


def test_deleted_model_is_freed_without_the_collector():
    model = agrikern.models.create("yolov5n")
    model(torch.rand(2, 3, 64, 64))
    model.eval()(torch.rand(2, 3, 64, 64))
    gc.collect()
    weights = list(map(weakref.ref, model.parameters()))
    gc.disable()
    try:
        del model
        assert not [weight for weight in weights if weight() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize("many_entries", [0, 10**9], ids=["native", "python"])
@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.m[0], "add", False),
        lambda block: setattr(block.cv2.conv, "forward", lambda x: x[:, :4]),
        lambda block: block.cv3._modules.update(act=torch.nn.Tanh()),
    ],
    ids=["changed", "added", "replaced"],
)
def test_both_loops_of_the_guard_see_an_entry_change(change, many_entries, monkeypatch):
    monkeypatch.setattr(guard, "MANY_ENTRIES", many_entries)
    block = randomized(layers.C3(8, 8)).eval()
    x = torch.randn(2, 8, 5, 5)
    before = block(x)
    change(block)
    with agrikern.use_backend("reference"):
        expected = block(x)
    assert error(block(x), expected) < 1e-5 < error(before, expected)
