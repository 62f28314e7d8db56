import pytest
import torch
from torch import nn

import agrikern
from agrikern import ops
from agrikern.detect import ComputeLoss, ComputeLossOTA, FocalLoss, losses, matching
from tests.detect import by_the_book
from tests.support import error, kernels_run


def problem(classes, count=14, name="yolov5n"):
    model = agrikern.models.create(name, classes)
    levels = [
        torch.randn(3, 3, 96 // s, 160 // s, 5 + classes, requires_grad=True) for s in (8, 16, 32)
    ]
    labels = torch.randint(2, (count, 1)) * 2, torch.randint(classes, (count, 1))  # none in image 1
    targets = torch.cat((*labels, torch.rand(count, 2), 0.6 * torch.rand(count, 2)), 1)
    return model, levels, targets


def assert_same(result, expected, levels):
    total, terms = result
    assert total.shape == (1,)
    assert error(terms[:3], expected) < 1e-5
    grads = (torch.autograd.grad(loss, levels) for loss in (total, 3 * expected.sum()))
    assert error(*grads) < 1e-5


@pytest.mark.parametrize("classes", [1, 4])
@pytest.mark.parametrize("masked", [False, True], ids=["compact", "as-on-a-gpu"])
@pytest.mark.parametrize(("name", "kind"), [("yolov5n", "ciou"), ("yolov5s-leaf", "siou")])
def test_yolov5_loss(classes, masked, name, kind, monkeypatch):
    model, levels, targets = problem(classes, name=name)
    # A cell's corner and its middle, the image's edge, a box of no size, and a twin in one cell.
    awkward = [
        [0, 0, 0.5, 0.5, 0.1, 0.2],
        [0, 0, 1, 1, 0.2, 0.2],
        [2, 0, 0.3, 0.3, 0, 0],
        [0, 0, 0.5, 0.5, 0.12, 0.2],
    ]
    targets, anchors = torch.cat((targets, torch.tensor(awkward))), model.model[-1].anchors
    model.hyp = {"label_smoothing": 0.1}
    monkeypatch.setattr(losses, "match", lambda *args, compact: matching.match(*args, not masked))
    found = by_the_book.matches(levels, targets, anchors)
    with kernels_run() as ran:
        result = ComputeLoss(model)(levels, targets)
    assert {"box_loss", "focal"} == set(ran)
    assert_same(result, by_the_book.terms(levels, targets, anchors, found, kind, 0.1), levels)


@pytest.mark.parametrize("classes", [1, 4])
def test_ota_loss(classes):
    model, levels, targets = problem(classes)
    anchors = model.model[-1].anchors
    found = by_the_book.simota(levels, targets, anchors)
    result = ComputeLossOTA(model)(levels, targets, torch.empty(3, 3, 96, 160))
    assert result[1][3] == pytest.approx(result[1][:3].sum())
    assert_same(result, by_the_book.terms(levels, targets, anchors, found), levels)


@pytest.mark.parametrize("loss", [ComputeLoss, ComputeLossOTA])
def test_a_step_without_targets(loss):
    model = agrikern.models.create("yolov5n", 2)
    total, terms = loss(model)(model(torch.rand(4, 3, 64, 64)), torch.empty(0, 6))
    total.backward()
    assert terms[0] == terms[2] == 0 < terms[1]
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_yolov5_loss_never_reads_a_value_off_the_cpu():
    model, levels, targets = problem(3)
    levels = [level.detach().to("meta").requires_grad_() for level in levels]
    total, _ = ComputeLoss(model.to("meta"))(levels, targets.to("meta"))
    total.backward()
    assert levels[0].grad.shape == levels[0].shape


def test_half_logits_give_an_fp32_loss():
    model, levels, targets = problem(3)
    with torch.autocast("cpu"):
        total, _ = ComputeLoss(model)([level.bfloat16() for level in levels], targets)
    assert total.dtype is torch.float32
    assert error(total, ComputeLoss(model)(levels, targets)[0]) < 1e-2


def test_focal_loss_wraps_a_cross_entropy():
    z, t = torch.randn(5, 3), torch.rand(5, 3)
    loss = FocalLoss(nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0])), 2.0)
    assert loss(z, t) == ops.focal_loss(z, t, 2.0, 0.25, 2.0, "mean")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda levels, t: (levels[:2], t), "predictions must be the model's training output"),
        (lambda levels, t: (levels, t[:, 1:]), r"targets must have shape \(n, 6\)"),
        (lambda levels, t: (levels, t + torch.eye(6)[0]), "image must be from 0 to 2"),
        (lambda levels, t: (levels, t + 3 * torch.eye(6)[1]), "class must be from 0 to 2"),
    ],
)
def test_bad_arguments(change, message):
    model, *arguments = problem(3)
    with pytest.raises(ValueError, match=message):
        ComputeLoss(model)(*change(*arguments))
