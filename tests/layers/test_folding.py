import copy

import pytest
import torch

import agrikern
from agrikern import layers
from tests.support import error, randomized

BLOCKS = {
    "depthwise-5x5": lambda: layers.Conv(8, 8, 5, groups=8),
    "groups-2": lambda: layers.Conv(8, 12, 3, groups=2),
    "dilation-3": lambda: layers.Conv(8, 4, 3, dilation=3),
    "1x3": lambda: layers.Conv(8, 4, (1, 3)),
    "repconv": lambda: layers.RepConv(8, 12, 3, 2),
    "repconv-identity-groups": lambda: layers.RepConv(8, 8, groups=2),
}


@pytest.mark.parametrize("make", BLOCKS.values(), ids=BLOCKS)
def test_fuse_keeps_the_result_and_is_idempotent(make):
    layer, x = randomized(make()).eval(), torch.randn(2, 8, 9, 10)
    expected = agrikern.restore(copy.deepcopy(layer))(x)
    for _ in range(2):
        layer.fuse()
        assert len(layer.state_dict()) == 2
        assert error(layer(x), expected) < 1e-5


def test_idetect_folds_its_implicit_layers_once():
    head = randomized(layers.IDetect(2, [[4, 6]], [8])).eval()
    maps = [torch.randn(1, 8, 3, 4)]
    expected = agrikern.restore(copy.deepcopy(head))(maps)
    head.fuse()
    head.fuse()
    assert error(head(maps), expected) < 1e-5


def test_repconv_names_a_wrong_kernel_size():
    with pytest.raises(ValueError, match="needs kernel_size 3 and padding 1, got 5"):
        layers.RepConv(8, 8, 5)
