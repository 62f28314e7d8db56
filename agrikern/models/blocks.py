"""The modules that a YAML row may name, and how each gets its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from agrikern import layers
from agrikern.models.grammar import MAX_ANCHORS, Description, Row


@dataclass(frozen=True)
class Inputs:
    """What is known of a row's inputs, one entry each."""

    channels: list[int]
    strides: list[float]


# Builds one module from the description, the row and its inputs.
Maker = Callable[[Description, Row, Inputs], nn.Module]


def _repeated(row: Row, make: Callable[[], nn.Module]) -> nn.Module:
    return make() if row.repeats == 1 else nn.Sequential(*(make() for _ in range(row.repeats)))


def _widths(model: Description, row: Row, inputs: Inputs) -> tuple[int, int]:
    return inputs.channels[0], model.scaled(row.arguments[0] if row.arguments else None)


def conv_like(cls: Callable[..., nn.Module]) -> Maker:
    """Takes (input channels, scaled output channels, ...)."""
    return lambda model, row, inputs: _repeated(
        row, lambda: cls(*_widths(model, row, inputs), *row.arguments[1:])
    )


def stage(cls: Callable[..., nn.Module]) -> Maker:
    """Takes the repeats as its third argument."""
    return lambda model, row, inputs: cls(
        *_widths(model, row, inputs), row.repeats, *row.arguments[1:]
    )


def verbatim(cls: Callable[..., nn.Module]) -> Maker:
    return lambda _, row, __: _repeated(row, lambda: cls(*row.arguments))


def head(cls: Callable[..., nn.Module]) -> Maker:
    def make(_: Description, row: Row, inputs: Inputs) -> nn.Module:
        num_classes, anchors = row.arguments
        if isinstance(anchors, int):  # placeholders, for a trainer to fit to its data
            anchors = [list(range(2 * min(anchors, MAX_ANCHORS)))] * len(inputs.channels)
        return cls(num_classes, anchors, inputs.channels, inputs.strides)

    return make


def _conv(*arguments: Any) -> nn.Module:
    """The seventh argument is the dilation in YOLOv5, and the activation in YOLOv7."""
    if len(arguments) == 7 and type(arguments[6]) is not int:
        return layers.Conv(*arguments[:6], activation=arguments[6])
    return layers.Conv(*arguments)


def same_width(make: Callable[..., nn.Module]) -> Maker:
    """Takes the input's width. A first argument is the nominal width, which must come to that."""

    def maker(model: Description, row: Row, inputs: Inputs) -> nn.Module:
        channels = inputs.channels[0]
        if row.arguments and channels not in (row.arguments[0], model.scaled(row.arguments[0])):
            raise ValueError(
                f"{row.module} keeps its input's {channels} channels, got {row.arguments[0]}"
            )
        return _repeated(row, lambda: make(channels, *row.arguments[1:]))

    return maker


def _cbam(channels: int, *options: int) -> nn.Module:
    """Forks write [width, reduction, kernel] or [width, kernel]. Only a kernel size is odd."""
    if len(options) == 1 and options[0] % 2:
        return layers.CBAM(channels, kernel_size=options[0])
    return layers.CBAM(channels, channels, *options)


def _coord_att(channels: int, *options: int) -> nn.Module:
    return layers.CoordAtt(channels, channels, *options)


def _nam(channels: int, spatial: Any = False, *_: Any) -> nn.Module:
    """Forks write a second width or a reduction, without effect. Only `true` adds the gate."""
    return layers.NAM(channels, spatial=spatial is True)


def _evc(channels: int, *_: int) -> nn.Module:
    """Forks write the width twice, and then two arguments that have no effect."""
    return layers.EVCBlock(channels)


def weighted_add(cls: Callable[..., nn.Module]) -> Maker:
    """Forks write [input width, output width] unscaled. One width is scaled, and none keeps it."""

    def make(model: Description, row: Row, inputs: Inputs) -> nn.Module:
        channels = inputs.channels[0]
        if len(row.arguments) > 1 and row.arguments[0] == channels:
            return cls(*row.arguments)
        return cls(channels, model.scaled(row.arguments[-1]) if row.arguments else channels)

    return make


BLOCKS: dict[str, Maker] = {
    "Conv": conv_like(_conv),
    "Bottleneck": conv_like(layers.Bottleneck),
    "RepConv": conv_like(layers.RepConv),
    "SPP": conv_like(layers.SPP),
    "SPPF": conv_like(layers.SPPF),
    "DWConv": conv_like(layers.DWConv),
    "GhostConv": conv_like(layers.GhostConv),
    "GhostBottleneck": conv_like(layers.GhostBottleneck),
    "Ghost": conv_like(layers.GhostBottleneck),
    "SAConv2d": conv_like(layers.SAConv2d),
    "CBAM": same_width(_cbam),
    "SE": same_width(layers.SE),
    "ECA": same_width(layers.ECA),
    "CoordAtt": same_width(_coord_att),
    "CrissCrossAttention": same_width(layers.CrissCrossAttention),
    "BiFPN_Add2": weighted_add(layers.BiFPN_Add2),
    "BiFPN_Add3": weighted_add(layers.BiFPN_Add3),
    "BiFPN_Concat2": verbatim(layers.BiFPN_Concat2),
    "BiFPN_Concat3": verbatim(layers.BiFPN_Concat3),
    "C3Ghost": stage(layers.C3Ghost),
    "SimConv": conv_like(layers.SimConv),
    "SimSPPF": conv_like(layers.SimSPPF),
    "BottleneckTransformer": conv_like(layers.BottleneckTransformer),
    "MHSA": same_width(layers.MHSA),
    "BoT3": stage(layers.BoT3),
    "GnConv": same_width(layers.GnConv),
    "gnconv": same_width(layers.GnConv),
    "HorBlock": same_width(layers.HorBlock),
    "C3HB": stage(layers.C3HB),
    "NAM": same_width(_nam),
    "NAMAttention": same_width(_nam),
    "CNAM": conv_like(layers.CNAM),
    "SimAM": same_width(layers.SimAM),
    "EVCBlock": same_width(_evc),
    "C3": stage(layers.C3),
    "SPPCSPC": stage(layers.SPPCSPC),
    "Concat": verbatim(layers.Concat),
    "MP": verbatim(layers.MP),
    "SP": verbatim(layers.SP),
    "Detect": head(layers.Detect),
    "IDetect": head(layers.IDetect),
    "nn.Conv2d": conv_like(nn.Conv2d),
    "nn.BatchNorm2d": lambda _, __, inputs: nn.BatchNorm2d(inputs.channels[0]),
    "nn.Identity": verbatim(nn.Identity),
    "nn.MaxPool2d": verbatim(nn.MaxPool2d),
    "nn.Upsample": verbatim(nn.Upsample),
    "nn.ZeroPad2d": verbatim(nn.ZeroPad2d),
}
