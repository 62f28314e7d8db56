import math

import pytest
import torch

from agrikern import layers, use_backend


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_decoded_values(backend):
    head = layers.Detect(1, [[10, 20]], [1], strides=[8]).eval().requires_grad_(False)
    head.m[0].weight.zero_()
    head.m[0].bias.copy_(torch.tensor([0, math.log(3), 0, math.log(3), 0, 0]))  # σ is ½ or ¾
    with use_backend(backend):
        rows, (logits,) = head([torch.zeros(1, 1, 2, 3)])
    assert logits.shape == (1, 1, 2, 3, 6)
    assert rows[0, 5].tolist() == pytest.approx(
        [2.5 * 8, 2 * 8, 10, 45, 0.5, 0.5]
    )  # row 1, column 2


def test_anchors_follow_the_order_of_the_strides():
    head = layers.Detect(1, [[64, 64], [8, 16]], [4, 4], strides=[8, 32])
    assert head.anchors.flatten().tolist() == [1, 2, 2, 2]


def test_detect_takes_yolov7s_saved_anchor_grid():
    head = layers.Detect(1, [[10, 20]], [1]).eval()
    head.load_state_dict(head.state_dict() | {"anchor_grid": torch.zeros(1, 1, 1, 1, 1, 2)})
    assert not head([torch.rand(1, 1, 2, 2)])[0][..., 2:4].any()
