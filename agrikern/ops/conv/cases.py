from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from agrikern.ops import Activation, Norm, Source, conv_bn_act
from agrikern.ops.conv import Conv
from agrikern.ops.conv.arguments import Filter, Geometry, Pair
from agrikern.parity.case import Call, Case, Shape, halved, pyramid, timed_cases


class Foldable(Call):
    """Lets `bench` fold the norm, as it does for a layer's eager baseline."""

    weight: Any
    bias: Any
    bn: Any

    def fuse(self) -> None:
        if bn := self.bn:
            state = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
            self.weight, self.bias = fuse_conv_bn_weights(self.weight, self.bias, *state)
            self.bn = None


def case(
    name: str,
    shapes: Sequence[Shape],
    out_channels: int,
    kernel: Pair = (1, 1),
    activation: Activation | str | None = "silu",
    *,
    norm: bool = True,
    bias: bool = False,
    residual: bool = False,
    **options: Any,
) -> Case:
    """A source that is half as high as the highest is upsampled."""
    options = {
        "stride": 1,
        "padding": (kernel[0] // 2, kernel[1] // 2),
        "dilation": 1,
        "groups": 1,
        **options,
    }
    size = max(shape[2:] for shape in shapes)
    in_channels = sum(shape[1] for shape in shapes) // options["groups"]

    def call(self: Any, maps: list[Tensor], residual: Tensor | None = None) -> Tensor:
        sources = [Source(x, upsample=x.shape[2] < size[0]) for x in maps]
        state = Norm.of(self.bn) if self.bn else None
        return conv_bn_act(sources, self.weight, self.bias, state, activation, residual, **options)

    def module() -> nn.Module:
        bn = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03) if norm else None
        weight = (out_channels, in_channels, *kernel)
        return Foldable(call, weight=weight, bias=(out_channels,) if bias else None, bn=bn)

    out = (shapes[0][0], out_channels, *Geometry.of(**options).output_size(size, kernel))
    return Case(name, module, [list(shapes), *[out] * residual])


def _of_upsampled(self: Any, maps: list[Tensor]) -> Tensor:
    return conv_bn_act(
        Source(maps[0], upsample=True), self.weight, self.bias, None, "silu", padding=3
    )


def _small_detector() -> nn.Module:
    """A stem, a 1×1 conv of two sources, and a padded head: between them, every GPU kernel."""

    def call(self: Any, image: Tensor, coarse: Tensor, residual: Tensor) -> Tensor:
        fine = conv_bn_act(image, self.stem, stride=2, padding=2)
        sources = [Source(coarse, upsample=True), Source(fine)]
        y = conv_bn_act(sources, self.neck, None, Norm.of(self.bn), "silu", residual)
        return Conv([Source(y)], Filter(self.head), self.bias, pads_channels=True).run()

    weights = {"stem": (16, 3, 6, 6), "neck": (16, 32, 1, 1), "head": (21, 16, 1, 1)}
    return Call(call, bias=(21,), bn=nn.BatchNorm2d(16, eps=1e-3, momentum=0.03), **weights)


LEAKY = Activation("leaky_relu", 0.1)

CASES = [
    Case("small-detector", _small_detector, [(2, 3, 12, 20), (2, 16, 3, 5), (2, 16, 6, 10)]),
    case("upsample-concat", [(2, 32, 3, 5), (2, 48, 6, 10)], 80, residual=True),
    case("three-odd-sources", [(2, 7, 5, 9), (2, 17, 5, 9), (2, 1, 5, 9)], 15, activation=LEAKY),
    case("upsampled-between", [(2, 9, 4, 6), (2, 20, 2, 3), (2, 5, 4, 6), (2, 3, 2, 3)], 37),
    case("wide-1x1", [(2, 136, 9, 8), (2, 72, 9, 8)], 152, activation="relu"),
    case("head-255", [(2, 40, 5, 7)], 255, activation=None, norm=False, bias=True),
    case("folded-norm", [(1, 24, 9, 6), (1, 8, 9, 6)], 33, norm=False, bias=True),
    case("bias-and-norm", [(2, 16, 7, 5)], 24, (3, 3), bias=True),
    case("stem-6x6", [(2, 3, 22, 18)], 32, (6, 6), stride=2, padding=2),
    case("stem-3x3", [(2, 3, 13, 17)], 17, (3, 3), "relu"),
    case("stem-6x6-even", [(2, 3, 22, 20)], 24, (6, 6), stride=2, padding=2),
    case("stem-3x3-even", [(2, 3, 9, 16)], 17, (3, 3), "gelu", bias=True),
    case("stem-grey-7x7", [(2, 1, 13, 12)], 8, (7, 7), "relu", stride=2),
    case("stem-residual", [(2, 4, 5, 8)], 8, (3, 3), residual=True),
    case("narrow-3x3-stride-2", [(2, 40, 9, 7)], 19, (3, 3), stride=2, residual=True),
    case("narrow-dilated", [(2, 8, 9, 11)], 24, (3, 2), dilation=(3, 2), padding=(3, 1)),
    case("narrow-strided-1x1", [(2, 24, 7, 9)], 8, stride=2),
    case("winograd-odd", [(2, 33, 15, 19)], 47, (3, 3), residual=True),
    case("winograd-wide", [(1, 150, 11, 12)], 70, (3, 3), "relu"),
    case("winograd-unpadded", [(2, 32, 14, 18)], 32, (3, 3), padding=0),
    case("winograd-stride-2", [(2, 65, 31, 23)], 81, (3, 3), stride=2),
    case("concat-3x3", [(2, 8, 4, 3), (2, 9, 8, 6)], 16, (3, 3)),
    case("dilated", [(2, 15, 9, 11)], 20, (3, 3), dilation=3, padding=3),
    case("winograd-dilated", [(2, 48, 23, 24)], 56, (3, 3), dilation=3, padding=3),
    case(
        "winograd-dilated-stride-2", [(2, 72, 47, 24)], 80, (3, 3), stride=2, dilation=3, padding=3
    ),
    case("1x5-stride-2x1", [(2, 9, 8, 11)], 18, (1, 5), stride=(2, 1)),
    case("strided-1x1", [(2, 20, 7, 9)], 12, stride=2),
    Case(
        "7x7-upsampled",
        lambda: Call(_of_upsampled, weight=(11, 9, 7, 7), bias=(11,)),
        [[(2, 9, 3, 5)]],
    ),
    case("wide-map", [(1, 6, 4, 83)], 20, (3, 3), stride=2, residual=True),
    case("many-pixels", [(2, 5, 24, 23)], 19, (2, 3), padding=1),
    case("winograd-many-tiles", [(2, 24, 41, 42)], 24, (3, 3)),
    case("groups-2", [(2, 16, 6, 7)], 24, (3, 3), groups=2),
]


def _stem(shape: Shape) -> Case:
    return case("stem", [shape], 32, (6, 6), stride=2, padding=2)


def _downsampling(shape: Shape) -> Case:
    return case("3x3-stride-2", [shape], 2 * shape[1], (3, 3), stride=2)


def _junction(shape: Shape) -> Case:
    return case("upsample-concat", [halved(shape), shape], shape[1])


CASES += [
    *timed_cases(_stem, {"640": (1, 3, 640, 640)}),
    *timed_cases(lambda shape: case("1x1", [shape], shape[1]), pyramid()),
    *timed_cases(lambda shape: case("3x3", [shape], shape[1], (3, 3)), pyramid(width=0.5)),
    *timed_cases(_downsampling, pyramid(width=0.5, scale=2)),
    *timed_cases(_junction, pyramid()),
]
