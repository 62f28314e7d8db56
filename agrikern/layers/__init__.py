"""Blocks to build with. Each has the hosts' state-dict keys, and runs fused from the start."""

from torch import nn

from agrikern.layers.atrous import SAC, SAConv2d
from agrikern.layers.attention import CBAM, CNAM, ECA, NAM, SE, CoordAtt, CrissCrossAttention, SimAM
from agrikern.layers.botnet import MHSA, BoT3, BottleneckTransformer
from agrikern.layers.conv import Conv, RepConv, SimConv
from agrikern.layers.csp import C3, Bottleneck
from agrikern.layers.evc import Encoding, EVCBlock
from agrikern.layers.ghost import C3Ghost, DWConv, GhostBottleneck, GhostConv
from agrikern.layers.heads import Detect, IDetect
from agrikern.layers.hornet import C3HB, GnConv, HorBlock
from agrikern.layers.junctions import BiFPN_Add2, BiFPN_Add3, BiFPN_Concat2, BiFPN_Concat3, Concat
from agrikern.layers.pooling import MP, SP, SPP, SPPCSPC, SPPF, SimSPPF

__all__ = [
    "C3",
    "C3HB",
    "CBAM",
    "CNAM",
    "ECA",
    "MHSA",
    "MP",
    "NAM",
    "SAC",
    "SE",
    "SP",
    "SPP",
    "SPPCSPC",
    "SPPF",
    "BiFPN_Add2",
    "BiFPN_Add3",
    "BiFPN_Concat2",
    "BiFPN_Concat3",
    "BoT3",
    "Bottleneck",
    "BottleneckTransformer",
    "C3Ghost",
    "Concat",
    "Conv",
    "CoordAtt",
    "CrissCrossAttention",
    "DWConv",
    "Detect",
    "EVCBlock",
    "Encoding",
    "GhostBottleneck",
    "GhostConv",
    "GnConv",
    "HorBlock",
    "IDetect",
    "RepConv",
    "SAConv2d",
    "SimAM",
    "SimConv",
    "SimSPPF",
    "fuse",
]


def fuse(model: nn.Module) -> None:
    """Folds BN, RepConv's branches and the implicit layers into their convs, in all our layers."""
    for module in list(model.modules()):
        if isinstance(module, Conv | RepConv | IDetect):
            module.fuse()
