"""Plans a conv that is not depthwise: in our kernels, or in PyTorch's with our epilogue."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops import norm_act
from agrikern.ops.conv import pytorch
from agrikern.ops.conv.arguments import ConvArguments, Filter, Geometry, Source
from agrikern.ops.conv.one_pass import plan_in_one_pass, with_converted_operands
from agrikern.ops.conv.reference import join
from agrikern.ops.conv.two_passes import (
    BoundConv,
    backward_by_source,
    has_second_pass,
    plan_in_two_passes,
)
from agrikern.ops.dispatch import Op, record_choices
from agrikern.ops.layout import as_read
from agrikern.ops.norm import NO_EPILOGUE, Epilogue
from agrikern.ops.operation import Converter, Run
from agrikern.runtime.maps import MapSpec, cast, check_map, matmul_dtypes

OP = Op("conv")

Sources = Sequence[tuple[MapSpec, bool]]  # each map, and whether it is upsampled


def pack_filter(weight: Tensor, groups: int = 1) -> Filter:
    """A snapshot of a weight that will not change again, which spares each call from packing it."""
    check_map("weight", weight)
    weight = weight.detach()
    with record_choices():  # apart from the caller's log, since nothing runs
        kernels = weight.is_cpu and OP.kernels(weight, (), Filter(weight), Geometry(groups=groups))
    if kernels and hasattr(kernels, "pack"):
        return kernels.pack(weight)
    return Filter(weight.contiguous(memory_format=torch.channels_last), packed_for="gpu")


def plan_dense(call: ConvArguments) -> Run | None:
    """Of one whole source, or of any sources without scales if the conv is 1×1."""
    first = call.sources[0].tensor
    dtype = matmul_dtypes(first)[0]
    specs, map_converters = zip(*(as_read(s.tensor, dtype) for s in call.sources), strict=True)
    sources = [(spec, source.upsample) for spec, source in zip(specs, call.sources, strict=True)]
    filter_ = call.filter
    convert_weight: Converter = None
    if filter_.weight.dtype is not dtype:
        convert_weight = partial(Tensor.to, dtype=dtype)
        filter_ = Filter(filter_.weight)
    residual, convert_residual = as_read(call.residual, dtype)
    z = specs[0].dense(call.result_shape)

    sample = cast(first, dtype)
    in_one_pass = call.is_one_pass
    kernels = OP.kernels(sample, call.sources, filter_, call.geometry, not in_one_pass)
    needs_norm = kernels is None if in_one_pass else has_second_pass(call)
    norm_kernels = norm_act.OP.kernels(sample) if needs_norm else None
    if norm_kernels is None and (needs_norm or kernels is None):
        return None

    if kernels and hasattr(kernels, "padded_stride"):
        is_plain_product = call.geometry.is_pointwise(filter_.weight) and not has_second_pass(call)
        if call.pads_channels and is_plain_product:
            z = z._replace(stride=kernels.padded_stride(z))
        takes_image = residual is None or not in_one_pass
        if takes_image and kernels.reads_any_layout(first.shape, filter_.weight, call.geometry):
            map_converters = (None,)

    if not in_one_pass:
        from_batch = call.norm is not None and call.norm.uses_batch_statistics
        conv = bound_conv(kernels, sources, filter_, call.geometry, z, with_moments=from_batch)
        run = plan_in_two_passes(conv, norm_kernels, call, residual)
    elif kernels:
        run = plan_in_one_pass(
            kernels.bind_forward(sources, filter_, call.geometry, residual, z), call
        )
    else:
        assert norm_kernels
        finish = norm_kernels.bind_forward(z, residual, z)
        run = plan_in_one_pass(_before(finish, _pytorch_conv(sources, call.geometry)), call)
    return with_converted_operands(run, convert_weight, convert_residual, map_converters)


def _before(
    finish: Callable[..., Tensor], convolve: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    def forward(
        maps: Sequence[Tensor], weight: Tensor, epilogue: Epilogue, residual: Any
    ) -> Tensor:
        z = convolve(maps, weight, None)
        return finish(z, epilogue, residual, z)

    return forward


def _pytorch_conv(sources: Sources, geometry: Geometry) -> Callable[..., Tensor]:
    upsampled = [upsample for _, upsample in sources]
    is_whole = upsampled == [False]

    def convolve(maps: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        x = maps[0] if is_whole else join(list(map(Source, maps, upsampled)))
        return pytorch.forward(x, weight, bias, geometry)

    return convolve


def bound_conv(
    kernels: ModuleType | None,
    sources: Sources,
    filter_: Filter,
    geometry: Geometry,
    z: MapSpec,
    with_moments: bool = False,
) -> BoundConv:
    """`with_moments` asks for z's, which only the GPU's kernels give."""
    if kernels and hasattr(kernels, "bound_conv"):
        return kernels.bound_conv(sources, filter_, geometry, z, with_moments)
    if kernels:
        with_epilogue = kernels.bind_forward(sources, filter_, geometry, None, z)

        def forward(maps: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
            return with_epilogue(
                maps, weight, NO_EPILOGUE if bias is None else Epilogue(bias=bias), None
            )
    else:
        forward = _pytorch_conv(sources, geometry)

    bind_backward = (kernels or pytorch).bind_backward
    backward = backward_by_source(bind_backward, sources, filter_.weight.shape, geometry)
    return BoundConv([spec for spec, _ in sources], z, forward, backward)
