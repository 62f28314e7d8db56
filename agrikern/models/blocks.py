"""The modules that a YAML row may name, and how each gets its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from agrikern import layers
from agrikern.models.grammar import Description, Row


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
            anchors = [list(range(2 * anchors))] * len(inputs.channels)
        return cls(num_classes, anchors, inputs.channels, inputs.strides)

    return make


def _conv(*arguments: Any) -> nn.Module:
    """The seventh argument is the dilation in YOLOv5, and the activation in YOLOv7."""
    if len(arguments) == 7 and type(arguments[6]) is not int:
        return layers.Conv(*arguments[:6], activation=arguments[6])
    return layers.Conv(*arguments)


BLOCKS: dict[str, Maker] = {
    "Conv": conv_like(_conv),
    "Bottleneck": conv_like(layers.Bottleneck),
    "RepConv": conv_like(layers.RepConv),
    "SPP": conv_like(layers.SPP),
    "SPPF": conv_like(layers.SPPF),
    "C3": stage(layers.C3),
    "SPPCSPC": stage(layers.SPPCSPC),
    "Concat": verbatim(layers.Concat),
    "MP": verbatim(layers.MP),
    "SP": verbatim(layers.SP),
    "Detect": head(layers.Detect),
    "IDetect": head(layers.IDetect),
    "nn.Conv2d": conv_like(nn.Conv2d),
    "nn.BatchNorm2d": lambda _, __, inputs: nn.BatchNorm2d(inputs.channels[0]),
    "nn.MaxPool2d": verbatim(nn.MaxPool2d),
    "nn.Upsample": verbatim(nn.Upsample),
    "nn.ZeroPad2d": verbatim(nn.ZeroPad2d),
}
