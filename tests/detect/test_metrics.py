import pytest
import torch

from agrikern.detect.metrics import score


def rows(*listed):
    """From (left, confidence, class) of boxes that are 10 wide."""
    return torch.tensor(
        [[x, 0, x + 10, 10, confidence, label] for x, confidence, label in listed]
    ).view(-1, 6)


def test_worked_example():
    truths = [rows((0, 1, 0), (20, 1, 0), (40, 1, 2)), rows((0, 1, 0), (20, 1, 0)), rows()]
    # Class 0, by confidence: a hit, a false alarm, a hit, and a hit with an IoU of 2/3.
    found = [
        rows((0, 0.9, 0), (20, 0.7, 0), (40, 0.95, 2), (70, 0.99, 1)),
        rows((2, 0.6, 0)),
        rows((5, 0.8, 0)),
    ]
    scores = score(found, truths, ["a", "b", "c"])
    first, last = scores.classes
    loose, tight = (26 + 50 * 0.75) / 101, (26 + 25 * 2 / 3) / 101
    assert (first.name, first.labels, last.name, last.ap50_95) == ("a", 4, "c", pytest.approx(1))
    assert (first.ap50, first.ap50_95) == pytest.approx((loose, 0.4 * loose + 0.6 * tight))
    assert (first.precision, first.recall, first.f1) == pytest.approx((0.75, 0.75, 0.75))
    assert scores.mean.ap50 == pytest.approx((loose + 1) / 2)
    assert scores.confidence <= 0.6


def test_nothing_found_and_more_than_a_hundred_found():
    crowd = rows(*((20 * i, 0.5, 0) for i in range(150)))
    assert score([rows()], [crowd], ["a"]).mean.ap50 == 0
    assert score([crowd], [crowd], ["a"]).mean.ap50_95 == pytest.approx(1)


def test_confusion_counts_each_label_and_each_confident_detection_once():
    truths = [rows((0, 1, 0), (20, 1, 0), (40, 1, 1), (60, 1, 1))]
    # A hit and its duplicate, the wrong class, a hit, and a false alarm below the confidence.
    found = [rows((0, 0.9, 0), (1, 0.8, 0), (20, 0.7, 1), (40, 0.6, 1), (90, 0.1, 1))]
    confusion = score(found, truths, ["a", "b"]).confusion
    assert confusion == {(0, 0): 1, (None, 0): 1, (0, 1): 1, (1, 1): 1, (1, None): 1}
