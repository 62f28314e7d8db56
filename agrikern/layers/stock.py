"""Whether a layer's children are still PyTorch's own, so that an op may stand for their calls.

Dynamo traces these, and guards what they read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from agrikern.ops.activation import IDENTITY, Activation
from agrikern.ops.conv.arguments import Geometry
from agrikern.ops.norm import Norm

_KINDS = {
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.ReLU6: "relu6",
    nn.Hardsigmoid: "hardsigmoid",
    nn.Hardswish: "hardswish",
    nn.Mish: "mish",
}


def is_stock(module: nn.Module, cls: type) -> bool:
    """Whether its call runs the forward of this class, and nothing else."""
    return type(module) is cls and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def geometry_of(conv: Any) -> Geometry | None:
    """Of a stock conv that pads with zeros."""
    if not is_stock(conv, nn.Conv2d) or conv.padding_mode != "zeros":
        return None
    return Geometry(conv.stride, conv.padding, conv.dilation, conv.groups)


def is_centred(conv: Any, size: int | None = None, groups: int = 1) -> bool:
    """Whether it is a stock square conv, of any or of this size, that keeps the size of a map."""
    geometry = geometry_of(conv)
    if geometry is None:
        return False
    side = size or conv.kernel_size[0] | 1
    wanted = Geometry(padding=(side // 2, side // 2), groups=groups)
    return geometry == wanted and conv.kernel_size == (side, side)


class Tail(NamedTuple):
    """The modules after a conv: what its op can take in, and the rest."""

    norm: Norm | None
    activation: Activation
    rest: Sequence[nn.Module]

    def finish(self, y: Tensor) -> Tensor:
        for module in self.rest:
            y = module(y)
        return y


def tail_of(modules: Sequence[Any]) -> Tail:
    rest = [module for module in modules if not is_stock(module, nn.Identity)]
    norm = Norm.of(rest.pop(0)) if rest and is_stock(rest[0], nn.BatchNorm2d) else None
    for cls, kind in _KINDS.items():
        if rest and is_stock(rest[0], cls):
            slope = rest[0].negative_slope if cls is nn.LeakyReLU else IDENTITY.slope
            return Tail(norm, Activation(kind, slope), rest[1:])
    return Tail(norm, IDENTITY, rest)
