"""The loss ops at their singular points, and against the formulas as they are published."""

import math

import pytest
import torch
import torch.nn.functional as F

import agrikern
from agrikern import ops
from tests.support import error

each_backend = pytest.mark.parametrize("backend", ["auto", "reference"])
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
SINGULAR = [
    ((0, 0, 2, 2), (0, 0, 2, 2), 0.0),
    ((1, 1, 3, 3), (0, 0, 4, 4), 0.773969),
    ((0, 0, 2, 2), (1, 0, 1, 2), 1.079831),
    ((0, 0, 2, 2), (1, 0, 3, 2), 0.766298),
    ((0, 0, 2, 2), (1, 1, 3, 3), 0.962304),
    ((0, 0, 300, 300), (10, 10, 310, 310), 0.124085),
    ((5, 5, 5, 5), (5, 5, 5, 5), 1.0),
]


@each_backend
@pytest.mark.parametrize("side", [0.0, 1e-7, 1e-6, 6e-5, 1e-4])
@pytest.mark.parametrize("loss", [ops.ciou_loss, ops.siou_loss])
def test_fp16_box_of_no_size_gets_a_finite_gradient(loss, side, backend):
    tiny = torch.tensor([[0, 0, side, side], [0, 0, side, 0], [0, 0, 0, side]]).half()
    whole = torch.tensor([[0, 0, 2, 3], [0, 0, 3, 0.5], [-1, -1, 1, 9]]).half()
    for boxes in ((tiny, whole), (whole, tiny)):
        with agrikern.use_backend(backend):
            losses = loss(*(x.requires_grad_() for x in boxes))
        assert all(grad.isfinite().all() for grad in torch.autograd.grad(losses.sum(), boxes))


def check_singular_points(dtype, device):
    pred, target, expected = (
        torch.tensor(column).to(device, dtype) for column in zip(*SINGULAR, strict=True)
    )
    torch.testing.assert_close(
        ops.siou_loss(pred, target), expected, atol=2e-6, rtol=2e-3 * (dtype is torch.half)
    )
    for loss in (ops.siou_loss, ops.ciou_loss):
        (grad,) = torch.autograd.grad(loss(pred.requires_grad_(), target).sum(), pred)
        with agrikern.use_backend("reference"):
            (exact,) = torch.autograd.grad(loss(pred.double(), target.double()).sum(), pred)
        assert grad.isfinite().all()
        torch.testing.assert_close(
            grad, exact, atol=1e-3 if dtype is torch.half else 1e-6, rtol=1e-5
        )


@each_backend
@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_singular_points(backend, dtype, device):
    with agrikern.use_backend(backend):
        check_singular_points(dtype, device)


def test_siou_is_the_papers_trigonometric_form():
    center, size = torch.rand(2, 2, 50, 2, dtype=torch.float64) * 9 + 1
    low, high = center - size / 2, center + size / 2
    overlap = (high.amin(0) - low.amax(0)).clamp(min=0).prod(1)
    iou, offset = overlap / (size.prod(2).sum(0) - overlap), center[1] - center[0]
    angle = (
        1 - 2 * torch.sin(torch.asin(offset[:, 1].abs() / offset.norm(dim=1)) - math.pi / 4) ** 2
    )
    distance = 1 - torch.exp(-(2 - angle[:, None]) * (offset / (high.amax(0) - low.amin(0))) ** 2)
    shape = (1 - torch.exp(-(size[0] - size[1]).abs() / size.amax(0))) ** 4
    assert (
        error(
            ops.siou_loss(*torch.cat((low, high), 2).float()),
            1 - iou + (distance + shape).sum(1) / 2,
        )
        < 1e-6
    )


def test_ciou_value():
    # IoU ½, centres 1 apart in a 4×2 hull, and aspect ratios of 1 and 2.
    v = 4 / math.pi**2 * (math.atan(2) - math.atan(1)) ** 2
    loss = ops.ciou_loss(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 4, 2]]))
    assert loss.item() == pytest.approx(0.5 + 1 / 20 + v * v / (0.5 + v), rel=1e-6)


@each_backend
@pytest.mark.parametrize("loss", [ops.siou_loss, ops.ciou_loss])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_no_boxes(loss, dtype, backend):
    pred = torch.empty(0, 4, dtype=dtype, requires_grad=True)
    with agrikern.use_backend(backend):
        each, mean = loss(pred, pred.detach()), loss(pred, pred.detach(), "mean")
    mean.backward()
    assert (each.shape, each.dtype, mean.dtype, mean.item()) == ((0,), dtype, dtype, 0)
    assert pred.grad.shape == (0, 4)


@each_backend
@pytest.mark.parametrize("gamma", [0.0, 0.5, 1.5])
def test_focal_loss(gamma, backend):
    z = torch.cat((4 * torch.randn(99), torch.tensor([0.0, 200, -200, 200, -200]))).requires_grad_()
    t = torch.cat((torch.rand(99), torch.tensor([1.0, 1, 0, 0, 1])))
    with agrikern.use_backend(backend):
        loss = ops.focal_loss(z, t, gamma, 0.25, 2.0)
    p = z.detach().double().sigmoid()
    entropy = F.binary_cross_entropy_with_logits(
        z.double(), t.double(), reduction="none", pos_weight=torch.tensor(2.0)
    )
    assert (
        error(
            loss, entropy * (t * 0.25 + (1 - t) * 0.75) * (1 - t * p - (1 - t) * (1 - p)) ** gamma
        )
        < 1e-6
    )
    assert torch.autograd.grad(loss.sum(), z)[0].isfinite().all()
