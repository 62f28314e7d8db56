"""Every layer at a small awkward size, and at the sizes that detectors give it."""

from functools import partial

from torch import nn

from agrikern import layers
from agrikern.runtime.case import PYRAMID, Case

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
    Case("spp", partial(layers.SPP, 18, 24), [(2, 18, 7, 9)]),
    Case("sppf", partial(layers.SPPF, 32, 20), [(2, 32, 8, 11)]),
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
