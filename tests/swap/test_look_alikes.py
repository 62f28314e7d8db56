"""A block that is not proven equal is left alone, with a reason, and keeps its result."""

import copy
import functools
import math
import random

import pytest
import torch
from torch import nn

import agrikern
from tests.support import error, randomized
from tests.swap import host

FEATURES = []


def wired(forward):
    """A block of two Units behind this forward."""
    block = type("Wired", (nn.Module,), {"forward": forward})()
    block.a, block.b, block.relu = host.Unit(4, 4), host.Unit(4, 4, 3), nn.ReLU(inplace=True)
    block.calls = 0
    return randomized(block).eval()


def overwrites_its_input(self, x):
    x += self.a(x)
    return x


def keeps_a_feature(self, x):
    FEATURES.append(y := self.a(x))
    return self.b(y)


def counts_its_calls(self, x):
    self.calls += 1
    return self.a(x) if self.calls < 100 else self.b(x)


def catches_errors(self, x):
    try:
        return self.a(x) * len(x)
    except Exception:
        return x


def drops_a_result(self, x):
    self.b(x)
    return self.a(x)


def splits_what_it_reads_again(self, x):
    y = self.a(x)
    return torch.cat([y, *y.chunk(2, 1)], 1)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.a(x) if x.shape[2] > 100 else self.b(x), "branches on the size"),
        (lambda self, x: self.a(x) if x.sum() > 0 else self.b(x), "branches on the size or the"),
        (lambda self, x: self.a(x) if x.dtype == torch.float32 else x, "depends on a dtype"),
        (lambda self, x: self.a(x) if x.dtype is torch.float32 else x, "depends on a dtype"),
        (lambda self, x: self.a(x) if x.device.type == "cpu" else x, "depends on a dtype"),
        (lambda self, x: self.a(x) if isinstance(x.size(2), int) else x, "calls isinstance"),
        (lambda self, x: self.a(x) / math.sqrt(x.shape[1]), "needs a size"),
        (lambda self, x: self.a(x).as_strided((4,), (1,)), "uses torch.Tensor.as_strided"),
        (catches_errors, "needs a size"),
        (lambda self, x: self.a(x) if random.random() < 2 else x, "calls random.random"),
        (keeps_a_feature, "changes `FEATURES`"),
        (counts_its_calls, "changes `calls`"),
    ],
)
def test_wiring_look_alikes(forward, reason):
    block, x = wired(forward), torch.randn(2, 4, 5, 6)
    expected = block(x.clone())
    report = agrikern.explain(agrikern.accelerate(block))
    assert reason in report.skipped[""]
    assert report.accelerated == {"a": "conv", "b": "conv"}
    assert error(block(x.clone()), expected) < 1e-5


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + 1.0001 * self.a(x),
        lambda self, x: torch.add(x, self.a(x), alpha=2),
        lambda self, x: torch.cat([self.a(x), x], 2),
        lambda self, x: self.a(x) + 1,
        lambda self, x: x + self.a(self.relu(x)),
        lambda self, x: torch.cat([x, self.a(self.relu(x))], 1),
        lambda self, x: self.relu(self.a(x) + x),
        lambda self, x: self.a(x) if self.training else self.b(x),
        overwrites_its_input,
        drops_a_result,
        splits_what_it_reads_again,
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_unusual_wiring_is_fused_and_keeps_its_effects(forward, training):
    plain = wired(forward).train(training)
    fast = agrikern.accelerate(copy.deepcopy(plain))
    first, second = torch.randn(2, 4, 5, 6).repeat(2, 1, 1, 1, 1)
    with torch.no_grad():
        assert (
            error((fast(second), list(fast.buffers())), (plain(first), list(plain.buffers())))
            < 1e-5
        )
    assert error(second, first) < 1e-5
    assert "" in agrikern.explain(fast).accelerated


class Clipped(host.Boxes):
    def decode(self, t, i):
        return super().decode(t, i).clamp(max=1e6)


class Shifted(host.Boxes):
    offset = 0.4999


class OtherwiseWhenLarge(host.Boxes):
    def decode(self, t, i):
        return super().decode(t, i) * (2 if t.shape[2] * t.shape[3] > 6400 else 1)


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Clipped, "uses clamp"),
        (Shifted, "no known variant"),
        (OtherwiseWhenLarge, "depends on the size"),
    ],
)
def test_head_look_alikes(cls, reason):
    assert reason in agrikern.explain(agrikern.accelerate(cls([4, 8]).eval())).skipped[""]


def test_class_level_setting_changed_after_the_proof(model, image, monkeypatch):
    plain = copy.deepcopy(model)
    agrikern.accelerate(model)(image)
    monkeypatch.setattr(host.Boxes, "offset", 0.0)
    assert error(model(image), plain(image)) < 1e-5


def test_edited_layer_loop(image):
    class Fork(host.Model):
        def _forward_once(self, x, stop_early=False):
            return self.model[4](self.model[1](self.model[0](x)))

    model = agrikern.accelerate(Fork())
    assert agrikern.explain(model).programs[""].count("conv(") == 3
    assert error(model(image), agrikern.restore(model)(image)) < 1e-5


def test_decorator_added_around_a_wrapped_forward_still_runs():
    class Outer(agrikern.layers.Conv):
        @functools.wraps(agrikern.layers.Conv.forward)
        def forward(self, x):
            return -super().forward(x)

    stage, x = agrikern.layers.C3(8, 8).eval(), torch.randn(1, 8, 5, 5)
    stage.cv2 = Outer(8, 4).eval()
    assert error(stage(x), agrikern.restore(copy.deepcopy(stage))(x)) < 1e-5
