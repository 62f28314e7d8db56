"""What a convolution reads, and the checks on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops.activation import IDENTITY, Activation
from agrikern.ops.norm import Norm, norm_operands, with_operands
from agrikern.ops.operation import Operation
from agrikern.runtime.backend import needs_graph
from agrikern.runtime.maps import check_map, check_tensor, is_channels_last

Pair = tuple[int, int]


class Source(NamedTuple):
    """Some of a convolution's input channels, read in place."""

    tensor: Tensor
    upsample: bool = False  # nearest, ×2
    scale: Tensor | None = None  # one value

    @property
    def size(self) -> Pair:
        _, _, height, width = self.tensor.shape
        return (2 * height, 2 * width) if self.upsample else (height, width)

    def stored_size(self, size: Pair) -> tuple[Any, ...]:
        """The size that its tensor needs, to be read at this one. Odd sides halve to a fraction."""
        return tuple(n / 2 if n % 2 else n // 2 for n in size) if self.upsample else size


def as_sources(name: str, value: Any) -> list[Source]:
    parts = value if isinstance(value, list | tuple) and not isinstance(value, Source) else [value]
    if not parts:
        raise ValueError(f"{name} must hold at least one source, got none")
    return [part if isinstance(part, Source) else Source(part) for part in parts]


def _pair(name: str, value: int | Sequence[int], least: int) -> Pair:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    match pair:
        case (int(y), int(x)) if least <= y < 2**31 and least <= x < 2**31:
            return y, x
    raise ValueError(f"{name} must be one or two integers of at least {least}, got {value!r}")


class Geometry(NamedTuple):
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    @classmethod
    def of(
        cls, stride: int | Pair, padding: int | Pair, dilation: int | Pair, groups: int
    ) -> "Geometry":
        if not isinstance(groups, int) or groups < 1:
            raise ValueError(f"groups must be a positive integer, got {groups!r}")
        pairs = _pair("stride", stride, 1), _pair("padding", padding, 0)
        return cls(*pairs, _pair("dilation", dilation, 1), groups)

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> Pair:
        stride, padding, dilation, _ = self
        return (
            (size[0] + 2 * padding[0] - dilation[0] * (kernel[0] - 1) - 1) // stride[0] + 1,
            (size[1] + 2 * padding[1] - dilation[1] * (kernel[1] - 1) - 1) // stride[1] + 1,
        )

    def is_pointwise(self, weight: Tensor) -> bool:
        """Whether the convolution is one matrix product over unmoved pixels."""
        return self == POINTWISE and weight.shape[2:] == (1, 1)

    def is_depthwise(self, weight: Tensor) -> bool:
        """Whether it is one centred 3×3, 5×5 or 7×7 stencil per channel, at stride 1 or 2."""
        channels, width, size, across = weight.shape
        stencil = self.groups == channels > 1 and width == 1 and size == across in (3, 5, 7)
        centred = self.padding == (size // 2, size // 2) and self.dilation == (1, 1)
        return stencil and centred and self.stride in ((1, 1), (2, 2))


POINTWISE = Geometry()


class Filter(NamedTuple):
    """A weight, beside a snapshot of it in the form that this device reads fastest."""

    weight: Tensor
    packed: Tensor | None = None
    packed_for: str = ""  # of a snapshot: the CPU level whose panels `packed` holds, or "gpu"
    phases: "Filter | None" = None  # what phases.py runs on a coarse map


@dataclass
class ConvArguments(Operation):
    """activation(norm(conv(sources))) + residual."""

    saves_launches = False

    sources: Sequence[Source]
    filter: Filter
    bias: Tensor | None = None
    geometry: Geometry = POINTWISE
    norm: Norm | None = None
    activation: Activation = IDENTITY
    residual: Tensor | None = None
    add: Callable[[Tensor, Tensor], Tensor] = add  # of the result and the residual
    gate: Tensor | None = None  # an Epilogue's, for inference with running statistics
    concat_with_input: bool = False  # Ghost's x ‖ y, before the residual is added
    # A 1×1 conv with only a bias may give a slice of a wider map, as Detect's 255 channels of 256.
    pads_channels: bool = False
    has_constant_scales: bool = False  # so that they may go into a snapshot of the weight
    recipes: Sequence[Any] = ()  # one for each source, or none
    returns_recipe: bool = False
    owns_gradient: bool = False  # nothing else holds the result's, so backward may overwrite it

    def operands(self) -> tuple[Any, ...]:
        """FIRST_MAP of them, then each source's map, each one's recipe, and any scales."""
        return (
            self.filter.weight,
            self.bias,
            self.residual,
            self.gate,
            *norm_operands(self.norm),
            *[source.tensor for source in self.sources],
            *(self.recipes or [None] * len(self.sources)),
            *[source.scale for source in self.sources if source.scale is not None],
        )

    def sources_among(self, operands: Sequence[Any]) -> list[Source]:
        scales = list(operands[FIRST_MAP + 2 * len(self.sources) :])
        return [
            Source(operands[FIRST_MAP + i], upsample, None if scale is None else scales.pop(0))
            for i, (_, upsample, scale) in enumerate(self.sources)
        ]

    def with_operands(self, *operands: Any) -> "ConvArguments":
        """The same settings with other tensors."""
        weight, bias, residual, gate, *norm = operands[:FIRST_MAP]
        return ConvArguments(
            sources=self.sources_among(operands),
            filter=Filter(weight),
            bias=bias,
            geometry=self.geometry,
            norm=with_operands(self.norm, *norm),
            activation=self.activation,
            residual=residual,
            add=self.add,
            gate=gate,
            concat_with_input=self.concat_with_input,
        )

    def blank(self) -> "ConvArguments":
        """Its settings alone, for a plan to keep."""
        return self.with_operands(*[None if x is None else ... for x in self.operands()])

    def keeps_channels_last(self) -> bool:
        maps = (source.tensor for source in self.sources)
        return is_channels_last(self.filter.weight) or all(map(is_channels_last, maps))

    @property
    def result_shape(self) -> tuple[int, ...]:
        batch, channels, *size = output_shape(self.sources, self.filter.weight, self.geometry)
        return batch, 2 * channels if self.concat_with_input else channels, *size

    @property
    def is_one_pass(self) -> bool:
        """Whether all that follows the conv can be its epilogue."""
        return not (self.norm and self.norm.uses_batch_statistics) and not needs_graph(
            *self.operands()
        )


RESIDUAL = 2  # positions among the operands
FIRST_MAP = 9


def output_shape(sources: Sequence[Source], weight: Tensor, geometry: Geometry) -> tuple[int, ...]:
    size = geometry.output_size(sources[0].size, weight.shape[2:])
    return (sources[0].tensor.shape[0], weight.shape[0], *size)


def check(
    sources: Sequence[Source], weight: Tensor, geometry: Geometry, dtypes: Sequence[torch.dtype]
) -> None:
    """Expects that the first source is a map."""
    first = sources[0].tensor
    channels = sources[0].tensor.shape[1]
    height, width = sources[0].size
    for i, source in enumerate(sources[1:], 1):
        check_map(f"x[{i}]", tensor := source.tensor)
        shape = (first.shape[0], tensor.shape[1], *source.stored_size((height, width)))
        check_tensor(f"x[{i}]", tensor, shape, first.device, dtypes)
        channels += tensor.shape[1]
    for i, source in enumerate(sources):
        if source.scale is not None:
            check_tensor(f"x[{i}].scale", source.scale, (), first.device, (*dtypes, torch.float32))

    check_map("weight", weight)
    out_channels, _, *kernel = weight.shape
    if channels % geometry.groups or out_channels % geometry.groups:
        raise ValueError(
            f"groups must divide the {channels} input and {out_channels} output channels, "
            f"got {geometry.groups}"
        )
    shape = (out_channels, channels // geometry.groups, *kernel)
    check_tensor("weight", weight, shape, first.device, dtypes)
    if not weight.numel() or min(geometry.output_size((height, width), kernel)) < 1:
        raise ValueError(
            f"weight of shape {tuple(weight.shape)} gives no output for x of size {height}×{width} "
            f"with padding {geometry.padding} and dilation {geometry.dilation}"
        )
