"""Which dense convs run in our implicit GEMM, and how they are put together from its parts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.conv import pointwise, pytorch, stem
from agrikern.ops.conv.arguments import Filter, Geometry, Source
from agrikern.ops.conv.gemm import BoundProduct, Product, Window
from agrikern.ops.conv.tiles import Precision
from agrikern.ops.conv.two_passes import BoundConv, backward_by_source
from agrikern.ops.norm import NO_EPILOGUE, Epilogue
from agrikern.ops.norm_act.gpu import bind_channel_sums
from agrikern.runtime.maps import MapSpec
from agrikern.runtime.triton_launch import VECTOR, is_ampere_or_newer

Sources = Sequence[tuple[MapSpec, bool]]

# On an H100 we beat cuDNN and a second pass on 3×3 convs whose input pixel is one 128-byte line,
# and on those of two lines while the map is small. Beyond that we take up to 1.35 times as long.
NARROW_BYTES = 128
SMALL_MAP = 2**20  # elements
MAX_TAPS = 9


def refusal(
    x: Tensor, sources: Sequence[Source], filter_: Filter, geometry: Geometry, trains: bool = True
) -> str | None:
    """`trains` is whether the conv is followed by batch statistics, or has gradients."""
    weight = filter_.weight
    if not is_ampere_or_newer(x.device):
        return "tl.dot needs compute capability 8.0"
    if geometry.groups > 1:
        return "cuDNN runs grouped convs"
    if any(not source.tensor.numel() for source in sources):
        return "empty source"
    if weight.numel() >= 2**31:
        return "the filter needs 64-bit offsets"
    if geometry.is_pointwise(weight) or reads_any_layout(x.shape, weight, geometry):
        return None
    if trains:
        return "in training, cuDNN is faster on all but 1×1 convs and the stem"
    depth = weight.shape[1]
    most_bytes = NARROW_BYTES * (2 if x.numel() < SMALL_MAP else 1)
    if depth % VECTOR or depth * x.element_size() > most_bytes or prod(weight.shape[2:]) > MAX_TAPS:
        return "cuDNN is faster on wide convs, and on those whose channels are not whole vectors"
    return None


reads_any_layout = stem.applies


def _bind(
    sources: Sources, filter_: Filter, geometry: Geometry, residual: MapSpec | None, out: MapSpec
) -> tuple[BoundProduct, Callable[..., Tensor]]:
    channels, depth, *kernel = filter_.weight.shape
    is_padded = out.stride > channels
    written = pointwise.padded(out) if is_padded else out
    new_output = written.allocator()
    window = Window((kernel[0], kernel[1]), geometry)
    product = Product(sources, written, (channels, depth * prod(kernel)), window, residual)
    multiply = BoundProduct(product, Precision.of(out))

    def forward(
        maps: Sequence[Tensor],
        weight: Tensor,
        epilogue: Epilogue,
        residual: Tensor | None,
        moments: Tensor | None = None,
    ) -> Tensor:
        rows = weight.contiguous(memory_format=torch.channels_last)
        y = multiply(maps, rows, new_output(), epilogue, residual, moments)
        return y[:, :channels] if is_padded else y

    return multiply, forward


def padded_stride(z: MapSpec) -> int:
    """The pixel stride at which a 1×1 conv writes whole vectors."""
    return pointwise.padded(z).stride


def bind_forward(
    sources: Sources,
    filter_: Filter,
    geometry: Geometry,
    residual_spec: MapSpec | None,
    out_spec: MapSpec,
) -> Callable[..., Tensor]:
    """`out_spec` is dense, or has the `padded_stride`."""
    x = sources[0][0]
    if residual_spec is None and stem.applies(x.shape, filter_.weight, geometry):
        return stem.BoundStem(x, filter_, geometry, out_spec).forward
    return _bind(sources, filter_, geometry, residual_spec, out_spec)[1]


def bound_conv(
    sources: Sources, filter_: Filter, geometry: Geometry, z: MapSpec, with_moments: bool
) -> BoundConv:
    specs = [spec for spec, _ in sources]
    is_stem = stem.applies(specs[0].shape, filter_.weight, geometry)
    convolve: Callable[..., Tensor]
    backward: Callable[..., Any]
    if is_stem:
        bound = stem.BoundStem(specs[0], filter_, geometry, z)
        product = bound.product
        convolve = bound.forward
        backward = bound.backward
    else:
        product, convolve = _bind(sources, filter_, geometry, None, z)
        backward = backward_by_source(
            pytorch.bind_backward, sources, filter_.weight.shape, geometry
        )
        if geometry.is_pointwise(filter_.weight):
            backward = pointwise.bind_backward(sources, z)

    def forward(maps: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Any:
        epilogue = NO_EPILOGUE if bias is None else Epilogue(bias=bias)
        if not with_moments:
            return convolve(maps, weight, epilogue, None)
        moments = product.new_moments()
        return convolve(maps, weight, epilogue, None, moments), moments

    conv = BoundConv(
        sources=specs,
        z=z,
        forward=forward,
        backward=backward,
        parts=product.parts if with_moments else None,
        bias_gradient=bind_channel_sums(z),
        reads_any_layout=is_stem,
    )
    if z.stride == z.shape[1]:
        return conv
    padded_sums = bind_channel_sums(pointwise.padded(z))
    return replace(
        conv,
        convert_gradient=pointwise.bind_padding(z),
        bias_gradient=lambda grad, dtype: padded_sums(grad, dtype)[: z.shape[1]],
    )
