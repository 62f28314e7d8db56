"""Every layer at a small awkward size, and at the sizes that detectors give it."""

from functools import partial

from torch import Tensor, nn

from agrikern import layers
from agrikern.layers.base import Layer
from agrikern.parity.case import PYRAMID, Case, Shape

ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119]]

CASES = [
    Case("conv", partial(layers.Conv, 17, 24, 3), [(2, 17, 9, 7)]),
    Case(
        "conv-leaky",
        partial(layers.Conv, 8, 15, 3, 2, activation=nn.LeakyReLU(0.1)),
        [(2, 8, 9, 12)],
    ),
    Case("bottleneck", partial(layers.Bottleneck, 34, 34), [(2, 34, 7, 10)]),
    Case("c3", partial(layers.C3, 20, 36, 2), [(2, 20, 9, 6)]),
    Case("spp", partial(layers.SPP, 18, 24, (3, 5, 7)), [(2, 18, 2, 17)]),
    Case("sppf", partial(layers.SPPF, 32, 20), [(4, 32, 2, 17)]),
    Case("sppcspc", partial(layers.SPPCSPC, 24, 16), [(2, 24, 6, 9)]),
    Case("repconv", partial(layers.RepConv, 15, 24, 3, 2), [(2, 15, 9, 8)]),
    Case("repconv-identity", partial(layers.RepConv, 24, 24), [(2, 24, 5, 8)]),
    Case("mp", layers.MP, [(2, 17, 7, 8)]),
    Case("detect", partial(layers.Detect, 2, ANCHORS, [16, 24]), [[(2, 16, 6, 10), (2, 24, 3, 5)]]),
    Case("idetect", partial(layers.IDetect, 3, ANCHORS, [9, 32]), [[(2, 9, 8, 6), (2, 32, 4, 3)]]),
    Case("sppf-p5", partial(layers.SPPF, 512, 512), [(4, 512, 20, 20)], timed=True),
    Case("sppcspc-p5", partial(layers.SPPCSPC, 1024, 512), [(4, 1024, 20, 20)], timed=True),
]
for level, (c, side) in PYRAMID.items():
    shapes = [(4, c, side, side)]
    CASES += [
        Case(f"conv-3x3-{level}", partial(layers.Conv, c, c, 3), shapes, timed=True),
        Case(f"c3-{level}", partial(layers.C3, c, c), shapes, timed=True),
        Case(f"repconv-{level}", partial(layers.RepConv, c, 2 * c), shapes, timed=True),
    ]


class _Junction(Layer):
    """A BiFPN node as a detector runs it: upsample, weighted concat, and the 1×1 Conv after it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.up, self.join = nn.Upsample(scale_factor=2), layers.BiFPN_Concat3()
        self.conv = layers.Conv(3 * channels, channels)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.conv(self.join([self.up(maps[0]), *maps[1:]]))


def _junction_shapes(batch: int, channels: int, height: int, width: int) -> list[Shape]:
    return [(batch, channels, height // 2, width // 2), *[(batch, channels, height, width)] * 2]


CASES += [
    Case("dwconv", partial(layers.DWConv, 17, 17, 3, 2), [(2, 17, 9, 8)]),
    Case("ghost-conv", partial(layers.GhostConv, 15, 34, 3, 2), [(2, 15, 11, 14)]),
    Case("ghost-bottleneck", partial(layers.GhostBottleneck, 36, 36), [(2, 36, 7, 9)]),
    Case(
        "ghost-bottleneck-stride-2", partial(layers.GhostBottleneck, 18, 44, 5, 2), [(2, 18, 9, 12)]
    ),
    Case("c3-ghost", partial(layers.C3Ghost, 20, 56, 2), [(2, 20, 6, 9)]),
    Case("cbam", partial(layers.CBAM, 70, reduction=8), [(2, 70, 7, 10)]),
    Case("se", partial(layers.SE, 50, 4), [(3, 50, 5, 4)]),
    Case("eca", partial(layers.ECA, 50, None), [(3, 50, 5, 4)]),
    Case("coord-att", partial(layers.CoordAtt, 37, reduction=4), [(2, 37, 6, 9)]),
    Case("criss-cross", partial(layers.CrissCrossAttention, 44), [(2, 44, 5, 9)]),
    Case("criss-cross-twice", partial(layers.CrissCrossAttention, 17, 2), [(2, 17, 7, 3)]),
    Case("bifpn-add", partial(layers.BiFPN_Add3, 17, 24), [[(2, 17, 5, 7)] * 3]),
    Case("bifpn-junction", partial(_Junction, 15), [_junction_shapes(2, 15, 6, 10)]),
    Case("sac", partial(layers.SAC, 17, 24, 3, 1, 1), [(2, 17, 7, 9)]),
    Case("sac-bn-stride-2", partial(layers.SAConv2d, 20, 33, 3, 2), [(2, 20, 11, 8)]),
]
for level, (c, side) in PYRAMID.items():
    shapes = [(4, c, side, side)]
    CASES += [
        Case(f"ghost-{level}", partial(layers.GhostConv, c, c), shapes, timed=True),
        Case(f"cbam-{level}", partial(layers.CBAM, c), shapes, timed=True),
        Case(f"eca-{level}", partial(layers.ECA, c), shapes, timed=True),
        Case(f"coord-att-{level}", partial(layers.CoordAtt, c), shapes, timed=True),
        Case(f"criss-cross-{level}", partial(layers.CrissCrossAttention, c), shapes, timed=True),
        Case(
            f"bifpn-junction-{level}",
            partial(_Junction, c),
            [_junction_shapes(4, c, side, side)],
            timed=True,
        ),
        Case(
            f"sac-{level}",
            partial(layers.SAConv2d, c, c, 3, 2),
            [(4, c, 2 * side, 2 * side)],
            timed=True,
        ),
    ]


class _Series(Layer):
    """Rows that follow each other in a detector."""

    def __init__(self, *rows: nn.Module) -> None:
        super().__init__()
        self.rows = nn.Sequential(*rows)

    def forward(self, x: Tensor) -> Tensor:
        return self.rows(x)


def _evc(channels: int) -> nn.Module:
    return _Series(nn.Upsample(scale_factor=2), layers.EVCBlock(channels))


def _bot3(channels: int) -> nn.Module:
    return layers.BoT3(channels, channels, position="relative")


CASES += [
    Case("sim-sppf", partial(layers.SimSPPF, 18, 24), [(2, 18, 7, 6)]),
    Case("simam", layers.SimAM, [(2, 17, 5, 9)]),
    Case("nam-both-halves", partial(layers.NAM, 7, True), [(2, 7, 5, 9)]),
    Case("cnam", partial(layers.CNAM, 37, 37), [(2, 37, 6, 5)]),
    Case("bot3", partial(layers.BoT3, 20, 48), [(2, 20, 5, 7)]),
    Case("mhsa-relative", partial(layers.MHSA, 36, 4, 6, 3, "relative"), [(2, 36, 7, 5)]),
    Case("gnconv", partial(layers.GnConv, 20, 3, 1 / 3), [(2, 20, 9, 6)]),
    Case("c3hb", partial(layers.C3HB, 20, 32), [(4, 20, 3, 4)]),
    Case("evc", partial(layers.EVCBlock, 36), [(2, 36, 5, 7)]),
    Case("evc-upsampled", partial(_evc, 36), [(2, 36, 2, 2)]),
    Case("sim-sppf-p5", partial(layers.SimSPPF, 512, 512), [(4, 512, 20, 20)], timed=True),
    Case("bot3-p5", partial(_bot3, 512), [(4, 512, 20, 20)], timed=True),
    Case("evc-p4", partial(_evc, 256), [(4, 256, 20, 20)], timed=True),
]
for level, (c, side) in PYRAMID.items():
    shapes = [(4, c, side, side)]
    CASES += [
        Case(f"simam-{level}", layers.SimAM, shapes, timed=True),
        Case(f"nam-{level}", partial(layers.NAM, c), shapes, timed=True),
        Case(f"c3hb-{level}", partial(layers.C3HB, c, c), shapes, timed=True),
    ]
