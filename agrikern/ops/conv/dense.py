"""Plans a conv that is not depthwise: in our kernels, or in PyTorch's with our epilogue."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops import norm_act
from agrikern.ops.conv import pytorch
from agrikern.ops.conv.arguments import ConvArguments, Filter, Geometry, Source
from agrikern.ops.conv.one_pass import plan_in_one_pass, with_converted_operands
from agrikern.ops.conv.reference import join
from agrikern.ops.conv.two_passes import BoundConv, has_second_pass, plan_in_two_passes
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
    kernels = OP.kernels(sample, call.sources, filter_, call.geometry)
    in_one_pass = call.is_one_pass
    needs_norm = kernels is None if in_one_pass else has_second_pass(call)
    norm_kernels = norm_act.OP.kernels(sample) if needs_norm else None
    if norm_kernels is None and (needs_norm or kernels is None):
        return None

    if not in_one_pass:
        conv = bound_conv(kernels, sources, filter_, call.geometry, z)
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
    kernels: ModuleType | None, sources: Sources, filter_: Filter, geometry: Geometry, z: MapSpec
) -> BoundConv:
    gradients = (kernels or pytorch).backward
    upsampled = [upsample for _, upsample in sources]
    widths = [spec.shape[1] for spec, _ in sources]
    if kernels:
        with_epilogue = kernels.bind_forward(sources, filter_, geometry, None, z)

        def forward(maps: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
            return with_epilogue(
                maps, weight, NO_EPILOGUE if bias is None else Epilogue(bias=bias), None
            )
    else:
        forward = _pytorch_conv(sources, geometry)  # type: ignore[assignment]

    def backward(
        grad: Tensor,
        maps: Sequence[Tensor],
        weight: Tensor,
        needs_grad_maps: Sequence[bool],
        needs_grad_weight: bool,
        direct: None,
    ) -> tuple[Sequence[Tensor | None], Tensor | None]:
        if upsampled == [False]:
            grad_x, grad_weight = gradients(
                grad, maps[0], weight, geometry, needs_grad_maps[0], needs_grad_weight
            )
            return (grad_x,), grad_weight
        # A 1×1 conv commutes with upsampling, whose gradient is a sum over each 2×2 square.
        coarse = F.avg_pool2d(grad, 2, divisor_override=1) if any(upsampled) else None
        parts = zip(
            maps, upsampled, weight.split_with_sizes(widths, 1), needs_grad_maps, strict=True
        )
        pairs = [
            gradients(coarse if upsample else grad, x, columns, geometry, needed, needs_grad_weight)
            for x, upsample, columns, needed in parts
        ]
        grad_maps, grad_columns = zip(*pairs, strict=True)
        return grad_maps, torch.cat(grad_columns, 1) if needs_grad_weight else None

    return BoundConv([spec for spec, _ in sources], z, forward, backward)
