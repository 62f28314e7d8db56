"""Our loss runs in place of an equal one, and a fork's results are always the fork's own."""

import importlib
import os
import random
import shutil
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import agrikern
from agrikern.detect import loss_substitute
from agrikern.detect.host_loss import replacing_host_loss
from agrikern.ops.box_loss import reference
from tests.detect import host_like_loss
from tests.detect.host_like_loss import ComputeLoss
from tests.support import error, kernels_run

ANCHORS = torch.tensor([[1.2, 1.6], [2.0, 3.7], [4.1, 2.9]]).repeat(3, 1, 1)
SCHEDULE = SimpleNamespace(epoch=0)
EPOCH = 0
STOCK_CALL = ComputeLoss.__call__


def batch(count=10, classes=3, dtype=torch.float32, width=160):
    levels = [
        torch.randn(2, 3, 128 // s, width // s, 5 + classes).to(dtype).requires_grad_()
        for s in (8, 16, 32)
    ]
    labels = (torch.randint(2, (count, 1)), torch.randint(classes, (count, 1)))
    targets = torch.cat((*labels, torch.rand(count, 2), 0.2 + 0.3 * torch.rand(count, 2)), 1)
    return levels, targets


def is_ours(loss, **options):
    """Whether our kernels gave one call's result, which must be the host's either way."""
    levels, targets = batch(**options)
    expected = STOCK_CALL(loss, levels, targets)
    result = loss(levels, targets)
    assert error(result, expected) < 1e-5
    gradients = [torch.autograd.grad(total, levels) for total, _ in (result, expected)]
    assert error(*gradients) < max(1e-5, torch.finfo(levels[0].dtype).eps)
    return has_our_node(result[0].grad_fn)


def has_our_node(node):
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return True
    return node is not None and any(has_our_node(each) for each, _ in node.next_functions[:1])


@pytest.fixture
def reports():
    lines = []
    with replacing_host_loss(lines.append):
        yield lines


class FourItems(ComputeLoss):
    def items(self, terms):
        return torch.cat((terms, terms.sum(0, keepdim=True))).detach()


class Siou(ComputeLoss):
    def misses(self, boxes, truths):
        return reference.box_loss(boxes, truths, "siou")


@pytest.mark.parametrize("cls", [ComputeLoss, FourItems, Siou])
@pytest.mark.parametrize(
    "options", [{}, {"classes": 1}, {"dtype": torch.float16}], ids=["plain", "one-class", "fp16"]
)
def test_equal_loss_is_replaced_from_its_second_call(cls, options, reports):
    loss = cls(ANCHORS)
    assert [is_ours(loss, **options) for _ in range(3)] == [False, True, True]
    (line,) = reports
    assert "runs in its place" in line


def fork(**members):
    return type("ComputeLoss", (ComputeLoss,), members)(ANCHORS)


def weighted(weight):
    """A fork that weights each box's loss by `weight(self, truths)`."""

    def misses(self, boxes, truths):
        return reference.box_loss(boxes, truths, "ciou") * weight(self, truths)

    return fork(misses=misses)


def only_gradient(self, boxes, truths):
    return reference.box_loss(boxes + 0.01 * (boxes - boxes.detach()), truths, "ciou")


def slide(self, logits, wanted):
    return F.binary_cross_entropy_with_logits(logits, wanted, weight=1 + (wanted > 0.6) * 0.5)


def counting(self, truths):
    self.calls = self.calls + 1 if "calls" in self.__dict__ else 1
    return 1 + (self.calls > 1000)


def rebalancing(self, terms):
    self.balance[0] *= 1 + 1e-9
    return terms.detach()


def remembering(self, terms):
    self.last = terms.detach()
    return self.last


def scaling_targets(self, targets, anchors, grid):
    targets[:, 4:] += 1e-9
    return ComputeLoss.matches(self, targets, anchors, grid)


def logging(self, terms):
    print("a step")
    return terms.detach()


def tiny(truths):
    return truths[:, 2] - truths[:, 0] < 0.4


FORKS = {
    "gain": (lambda: weighted(lambda *_: 1.001), "differs"),
    "gradient-only": (lambda: fork(misses=only_gradient), "box gradient"),
    "slide": (lambda: fork(entropy=slide), "differs"),
    "tiny-boxes": (lambda: weighted(lambda _, t: 1 + 0.01 * tiny(t)), "differs"),
    "crowds": (lambda: weighted(lambda _, t: 1 + (len(t) > 500)), "differs"),
    "best-iou-wins": (lambda: fork(best_iou_wins=True), "differs"),
    "branch-on-value": (lambda: weighted(lambda _, t: 2 if t.max() > 1e4 else 1), "__bool__"),
    "call-counter": (lambda: weighted(counting), "changes its state"),
    "autobalance": (lambda: fork(items=rebalancing), "changes its state"),
    "stores-a-result": (lambda: fork(items=remembering), "changes its state"),
    "writes-targets": (lambda: fork(matches=scaling_targets), "writes to its arguments"),
    "prints": (lambda: fork(items=logging), "uses print"),
    "torch-random": (lambda: weighted(lambda *_: 1 + (torch.rand(()) > 2)), "random numbers"),
    "python-random": (lambda: weighted(lambda *_: 1 + (random.random() > 2)), "uses"),
    "clock": (lambda: weighted(lambda *_: 1 + (time.time() < 0)), "uses time"),
    "environment": (lambda: weighted(lambda *_: 1 + ("LATE" in os.environ)), "uses"),
    "holds-the-model": (lambda: fork(model=agrikern.models.create("yolov5n")), "own code"),
}


@pytest.mark.parametrize(("make", "reason"), FORKS.values(), ids=FORKS)
def test_fork_keeps_its_own_code(make, reason, reports):
    loss = make()
    loss(*batch())
    with kernels_run() as ran:
        loss(*batch())
    assert not ran
    (line,) = reports
    assert "runs its own code" in line
    assert reason in line


def test_running_state_and_random_numbers_are_as_without_us(reports):
    class Scale:
        mean = 1.0

    def running_mean(self, truths):
        Scale.mean = 0.9 * Scale.mean + 0.1 * truths.mean()
        return Scale.mean

    def totals(backend, weight):
        torch.manual_seed(0)
        Scale.mean = 1.0
        loss = weighted(weight)
        with agrikern.use_backend(backend):
            return [loss(*batch())[0].item() for _ in range(3)]

    for weight in (running_mean, lambda *_: torch.rand(())):
        assert totals("auto", weight) == totals("reference", weight)
    assert len(reports) == 2


@pytest.mark.parametrize("holder", ["instance", "class", "global", "namespace", "tensor"])
def test_edit_that_starts_at_some_epoch(holder, reports, monkeypatch):
    def late(self, truths):
        return 1 + (self.epoch + EPOCH + SCHEDULE.epoch + self.counter > 10)

    loss = weighted(late)
    type(loss).epoch = 0
    loss.counter = torch.zeros(())
    assert [is_ours(loss), is_ours(loss)] == [False, True]
    if holder == "global":
        monkeypatch.setitem(globals(), "EPOCH", 11)
    elif holder == "tensor":
        loss.counter.data += 11
    else:
        owner = {"instance": loss, "class": type(loss), "namespace": SCHEDULE}[holder]
        monkeypatch.setattr(owner, "epoch", 11)
    assert [is_ours(loss), is_ours(loss)] == [False, False]
    assert "runs its own code" in reports[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda loss: loss.hyp.update(box=0.2, anchor_t=2.5),
        lambda loss: setattr(loss, "gr", 0.5),
        lambda loss: loss.anchors.mul_(1.5),
        lambda loss: setattr(loss, "anchors", 0.5 * ANCHORS),
    ],
    ids=["hyp", "gr", "anchors-in-place", "anchors-replaced"],
)
def test_changed_setting_is_followed(change, reports):
    loss = ComputeLoss(ANCHORS.clone())
    assert [is_ours(loss), is_ours(loss)] == [False, True]
    change(loss)
    assert [is_ours(loss), is_ours(loss)] == [False, True]
    assert len(reports) == 1


def test_anchors_rewritten_with_the_same_values_as_under_ddp(reports):
    loss = ComputeLoss(ANCHORS.clone())
    assert not is_ours(loss)
    loss.anchors.copy_(ANCHORS)
    assert is_ours(loss)


def test_settings_that_keep_changing_end_the_probes(reports, monkeypatch):
    monkeypatch.setattr(loss_substitute, "MAX_PROBES", 2)
    loss = ComputeLoss(ANCHORS)
    for loss.gr in (0.1, 0.2, 0.3):
        assert not is_ours(loss)
    assert "keep changing" in reports[-1]


def test_new_shape_and_every_so_many_calls_are_compared_again(reports, monkeypatch):
    monkeypatch.setattr(loss_substitute, "RECHECK_EVERY", 5)
    loss = ComputeLoss(ANCHORS)
    widths = (160, 160, 96, 96, 160, 160)
    assert [is_ours(loss, width=width) for width in widths] == [False, True] * 3
    assert len(reports) == 1


def test_validation_under_inference_mode(reports):
    loss = ComputeLoss(ANCHORS)
    with torch.inference_mode():
        levels, targets = batch()
        expected = loss(levels, targets)
        with kernels_run() as ran:
            assert error(loss(levels, targets), expected) < 1e-5
    assert ran
    assert [is_ours(loss), is_ours(loss)] == [False, True]


def test_overflowed_batch_decides_nothing(reports):
    loss = ComputeLoss(ANCHORS)
    levels, targets = batch()
    assert loss([level * torch.nan for level in levels], targets)[0].isnan()
    assert not reports
    assert [is_ours(loss), is_ours(loss)] == [False, True]


def test_loss_that_is_imported_inside_the_block_and_restored_after(tmp_path, monkeypatch):
    shutil.copy(host_like_loss.__file__, tmp_path / "forked_loss.py")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    with replacing_host_loss(lambda _: None):
        loss = importlib.import_module("forked_loss").ComputeLoss(ANCHORS)
        del sys.modules["forked_loss"]
        assert [is_ours(loss), is_ours(loss)] == [False, True]
    assert not is_ours(loss)
    assert sys.meta_path == finders
