"""The weights of a switchable atrous convolution."""

from typing import NamedTuple

from torch import Tensor

from agrikern.ops.conv.arguments import Filter, Geometry, Source
from agrikern.ops.conv.arguments import check as check_conv
from agrikern.runtime.maps import check_map, check_tensor, matmul_dtypes

RATE = 3  # of the far branch's dilation and padding
POOL = 5  # the side of the mean that the switch reads
TENSORS = 8  # in an Atrous


class Pointwise(NamedTuple):
    """A 1×1 conv's weight, [outputs, inputs, 1, 1], and bias."""

    weight: Tensor
    bias: Tensor


class Atrous(NamedTuple):
    near: Tensor | Filter  # the standardised weight
    far: Tensor | Filter  # the same plus `weight_diff`
    pre_context: Pointwise
    switch: Pointwise
    post_context: Pointwise

    @classmethod
    def of(cls, near: Tensor, far: Tensor, *convs: Tensor) -> "Atrous":
        """From what `tensors` gives."""
        pre_context, switch, post_context = map(Pointwise, convs[::2], convs[1::2])
        return cls(near, far, pre_context=pre_context, switch=switch, post_context=post_context)

    @property
    def filters(self) -> tuple[Filter, Filter]:
        near, far = (w if isinstance(w, Filter) else Filter(w) for w in (self.near, self.far))
        return near, far

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (
            *(f.weight for f in self.filters),
            *self.pre_context,
            *self.switch,
            *self.post_context,
        )


def dilated(geometry: Geometry) -> Geometry:
    (pad_y, pad_x) = geometry.padding
    (step_y, step_x) = geometry.dilation
    return geometry._replace(
        padding=(RATE * pad_y, RATE * pad_x), dilation=(RATE * step_y, RATE * step_x)
    )


def check(x: Tensor, weights: Atrous, geometry: Geometry) -> tuple[int, ...]:
    """Returns the shape of the result."""
    check_map("x", x)
    if min(x.shape[2:]) <= POOL // 2:
        raise ValueError(
            f"x must be at least 3×3 to be reflected for the switch, got shape {tuple(x.shape)}"
        )
    (near, far) = (f.weight for f in weights.filters)
    dtypes = matmul_dtypes(x)[1]
    check_conv([Source(x)], near, geometry, dtypes)
    check_tensor("weights.far", far, near.shape, x.device, dtypes)
    size = geometry.output_size(x.shape[2:], near.shape[2:])
    pooled = geometry._replace(padding=(0, 0)).output_size(x.shape[2:], (1, 1))
    if not size == pooled == dilated(geometry).output_size(x.shape[2:], near.shape[2:]):
        raise ValueError(
            f"padding must be half the dilated kernel, for both branches to agree in size, "
            f"got {geometry.padding}"
        )
    inputs = x.shape[1]
    outputs = len(near)
    for name, shape in (
        ("pre_context", (inputs, inputs)),
        ("switch", (1, inputs)),
        ("post_context", (outputs, outputs)),
    ):
        weight, bias = getattr(weights, name)
        check_tensor(f"weights.{name}.weight", weight, (*shape, 1, 1), x.device, dtypes)
        check_tensor(f"weights.{name}.bias", bias, shape[:1], x.device, dtypes)
    return len(x), outputs, *size
