import copy

import pytest
import torch

import agrikern
from agrikern.models import create
from tests.support import error, randomized


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "classes", "parameters", "folded"),
    [
        ("yolov5s", None, 7_235_389, 7_225_885),
        ("yolov5s", 2, 7_025_023, 7_015_519),
        ("yolov5s-obstacle", 2, 4_047_795, 4_038_979),
        ("yolov5s-leaf", 4, 6_703_249 + 2 * 39 * 64, 6_698_993),  # position tables
        ("yolov5s-flower", 3, 7_492_937, 7_483_945),
        ("yolov7-wheat", 1, 45_279_183, 44_562_937),
        ("yolov7", None, 37_622_682, 36_905_341),
        ("yolov7", 1, 37_196_556, 36_479_926),
    ],
)
def test_parameter_counts(name, classes, parameters, folded):
    model = create(name, classes)
    assert count(model) == parameters
    assert count(model.fuse()) == folded


@pytest.mark.parametrize("name", agrikern.models.NAMES)
def test_outputs_and_nothing_left_alone(name):
    model = create(name, num_classes=3)
    assert model.stride.tolist() == [8, 16, 32]
    assert [tuple(y.shape) for y in model(torch.rand(2, 3, 64, 96))] == [
        (2, 3, 8, 12, 8),
        (2, 3, 4, 6, 8),
        (2, 3, 2, 3, 8),
    ]
    assert not agrikern.explain(model).skipped


@pytest.mark.parametrize(
    "name", ["yolov5n", "yolov7-tiny", "yolov5s-obstacle", "yolov5s-leaf", "yolov5s-flower"]
)
def test_fused_wiring_is_exact_in_training(name):
    fast = randomized(create(name, 2)).double()
    plain, x = agrikern.restore(copy.deepcopy(fast)), torch.randn(2, 3, 64, 96).double()
    for model in (fast, plain):
        sum(y.square().mean() for y in model(x)).backward()
    grads = [
        torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        for model in (fast, plain)
    ]
    assert error(*grads) < 1e-9


def test_converges_as_pytorch_does():
    fast, x = create("yolov5n", 1), torch.rand(4, 3, 64, 64)
    plain = agrikern.restore(copy.deepcopy(fast))
    targets = [y.detach() + torch.randn_like(y) for y in copy.deepcopy(plain)(x)]

    def losses(model):
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(30):
            loss = sum(
                (y - target).square().mean() for y, target in zip(model(x), targets, strict=True)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours, theirs = list(losses(fast)), list(losses(plain))
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5)
    assert ours[-1] == pytest.approx(theirs[-1], rel=0.05)
    assert ours[-1] < ours[0] / 3


def test_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match=r"one of yolov5n, .* got 'yolov9'"):
        create("yolov9")
