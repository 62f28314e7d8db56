"""Widths that cannot work fail at construction, with the numbers named."""

import pytest
import torch
import yaml
from torch import nn

import agrikern
from agrikern import layers
from tests.support import error


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.GhostBottleneck(64, 128), "stride 1 from 64 to 128"),
        (lambda: layers.GhostBottleneck(30, 30), "divisible by 4, got 30"),
        (lambda: layers.GhostConv(16, 33), "even number of output channels, got 33"),
        (lambda: layers.CBAM(8), "reduction of 16 .* got 8"),
        (lambda: layers.CBAM(512, 7), "keeps its 512 channels, got out_channels=7"),
        (lambda: layers.CBAM(512, kernel_size=4), "odd kernel_size, got 4"),
        (lambda: layers.SE(8), "reduction of 16 .* got 8"),
        (lambda: layers.ECA(64, 4), "odd kernel_size, got 4"),
        (lambda: layers.CoordAtt(64, 32), "keeps its 64 channels, got out_channels=32"),
        (lambda: layers.CoordAtt(64, reduction=0), "reduction of at least 1, got 0"),
        (lambda: layers.CrissCrossAttention(4), "reduction of 8 .* got 4"),
        (lambda: layers.SAC(8, 8, 3), "dilation 1 and padding 0"),
        (lambda: layers.BiFPN_Concat2(1, "l2"), "normalization must be one of"),
    ],
)
def test_error_names_the_numbers(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("arguments", "hidden", "size"),
    [
        ([1024, 7], 32, 7),
        ([1024, 3], 32, 3),
        ([1024, 8], 64, 7),
        ([1024, 4, 3], 128, 3),
        ([], 32, 7),
    ],
)
def test_yaml_scales_the_width_and_never_the_kernel(tmp_path, arguments, hidden, size):
    rows = [[-1, 1, "Conv", [1024]], [-1, 1, "CBAM", arguments]]
    config = {"nc": 1, "anchors": 1, "width_multiple": 0.5, "backbone": rows, "head": []}
    (path := tmp_path / "model.yaml").write_text(yaml.safe_dump(config))
    block = agrikern.models.create(path).model[1]
    assert block.channel_attention.f1.weight.shape == (hidden, 512, 1, 1)
    assert block.spatial_attention.conv.kernel_size == (size, size)


def test_yaml_rows_of_eca_and_coordinate_attention():
    rows = [["ECA", []], ["ECA", [1024, 7]], ["ECA", [1024, None]]]
    rows += [["CoordAtt", [1024]], ["CoordAtt", [1024, 16]]]
    backbone = [[-1, 1, *row] for row in [["Conv", [1024]], *rows]]
    config = {"nc": 1, "anchors": 1, "width_multiple": 0.5, "backbone": backbone, "head": []}
    blocks = agrikern.models.Detector(config).model
    assert [block.conv.kernel_size for block in blocks[1:4]] == [(3,), (7,), (5,)]
    assert [block.conv1.weight.shape[:2] for block in blocks[4:]] == [(16, 512), (32, 512)]


def test_sac_keeps_the_function_of_a_plain_convs_checkpoint():
    conv, block, x = (
        nn.Conv2d(8, 12, 3, padding=1, bias=False),
        layers.SAC(8, 12, 3, 1, 1),
        torch.randn(2, 8, 6, 7),
    )
    block.load_state_dict(conv.state_dict(), strict=False)
    assert error(block(x), conv(x)) < 1e-5
    block.load_state_dict(block.state_dict())
    assert error(block(x), conv(x)) < 1e-5


def test_layer_whose_part_was_replaced_runs_that_part():
    class Negated(nn.Conv2d):
        def forward(self, x):
            return -super().forward(x)

    block, x = layers.CBAM(16), torch.randn(2, 16, 5, 5)
    block.spatial_attention["conv"] = Negated(2, 1, 7, padding=3)
    assert error(block(x), agrikern.restore(block)(x)) == 0
