"""Every layer at a small awkward size, and at the sizes that detectors give it."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, nn

from agrikern import layers
from agrikern.layers.base import Layer
from agrikern.parity.case import Case, Shape, halved, pyramid, timed_cases

ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119]]


def _timed(
    name: str, layer: Callable[[int], nn.Module], shapes: Mapping[str, Shape] | None = None
) -> list[Case]:
    """`layer` takes the input's channels. The shapes default to the three levels."""
    return timed_cases(
        lambda shape: Case(name, partial(layer, shape[1]), [shape]), shapes or pyramid()
    )


P5 = {"p5": pyramid()["p5"]}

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
    *_timed("sppf", lambda c: layers.SPPF(c, c), P5),
    *_timed("sppcspc", lambda c: layers.SPPCSPC(c, c // 2), {"p5": (4, 1024, 20, 20)}),
    *_timed("conv-3x3", lambda c: layers.Conv(c, c, 3)),
    *_timed("c3", lambda c: layers.C3(c, c)),
    *_timed("repconv", lambda c: layers.RepConv(c, 2 * c)),
]


class _Junction(Layer):
    """A BiFPN node as a detector runs it: upsample, weighted concat, and the 1×1 Conv after it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.up = nn.Upsample(scale_factor=2)
        self.join = layers.BiFPN_Concat3()
        self.conv = layers.Conv(3 * channels, channels)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.conv(self.join([self.up(maps[0]), *maps[1:]]))


def _junction(shape: Shape) -> Case:
    return Case("bifpn-junction", partial(_Junction, shape[1]), [[halved(shape), shape, shape]])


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
    _junction((2, 15, 6, 10)),
    Case("sac", partial(layers.SAC, 17, 24, 3, 1, 1), [(2, 17, 7, 9)]),
    Case("sac-bn-stride-2", partial(layers.SAConv2d, 20, 33, 3, 2), [(2, 20, 11, 8)]),
    *_timed("ghost", lambda c: layers.GhostConv(c, c)),
    *_timed("cbam", layers.CBAM),
    *_timed("eca", layers.ECA),
    *_timed("coord-att", layers.CoordAtt),
    *_timed("criss-cross", layers.CrissCrossAttention),
    *timed_cases(_junction, pyramid()),
    *_timed("sac", lambda c: layers.SAConv2d(c, c, 3, 2), pyramid(scale=2)),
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
    *_timed("sim-sppf", lambda c: layers.SimSPPF(c, c), P5),
    *_timed("bot3", _bot3, P5),
    *_timed("evc", _evc, {"p4": (4, 256, 20, 20)}),
    *_timed("simam", lambda _: layers.SimAM()),
    *_timed("nam", layers.NAM),
    *_timed("c3hb", lambda c: layers.C3HB(c, c)),
]
