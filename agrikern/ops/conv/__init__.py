"""Convolution over a list of sources, with batch normalisation, activation and residual.

At inference everything after the convolution is its epilogue. With batch statistics or gradients,
the convolution is followed by `batch_norm_act`, and only its own output is kept for backward.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops.activation import IDENTITY, Activation
from agrikern.ops.conv import arguments, phases, reference
from agrikern.ops.conv.arguments import Filter, Geometry, Pair, Source
from agrikern.ops.depthwise import depthwise_bn_act
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import channels_last, in_layout
from agrikern.ops.norm import Epilogue, Norm, check_norm, inference_epilogue
from agrikern.ops.norm_act import OP as NORM_OP
from agrikern.ops.norm_act import batch_norm_act, normalize
from agrikern.ops.norm_gate.reference import apply_gate
from agrikern.runtime.backend import needs_graph, needs_reference, side_for
from agrikern.runtime.maps import cast, check_map, check_tensor, is_channels_last, matmul_dtypes

OP = Op("conv")


def conv_bn_act(
    x: Tensor | Source | Sequence[Tensor | Source],
    weight: Tensor | Filter,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    activation: Activation | str | None = None,
    residual: Tensor | None = None,
    *,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
) -> Tensor:
    """activation(norm(conv2d(x, weight, bias))) + residual.

    A list stands for its concatenation along the channels, which a 1×1 convolution never writes.
    The result is channels-last if the weight or every source is.
    """
    sources = arguments.as_sources("x", x)
    geometry = Geometry.of(stride, padding, dilation, groups)
    filter_ = weight if isinstance(weight, Filter) else Filter(weight)
    check_norm(norm)
    return convolve(sources, filter_, bias, geometry, norm, Activation.of(activation), residual)


def convolve(
    sources: Sequence[Source],
    filter_: Filter,
    bias: Tensor | None,
    geometry: Geometry,
    norm: Norm | None,
    activation: Activation,
    residual: Tensor | None,
    gate: Tensor | None = None,
) -> Tensor:
    """`conv_bn_act`, once its options are in their one form. `gate` is an Epilogue's: it serves
    inference with running statistics, and no residual."""
    weight, state = filter_.weight, norm.tensors if norm else ()
    scales = [source.scale for source in sources if source.scale is not None]
    tensors = (*(source.tensor for source in sources), *scales, weight, bias, residual, *state)
    traced = needs_reference(*tensors)
    dtype = None if traced else _check(sources, weight, bias, geometry, norm, residual)
    if dtype is None or side_for(weight) == "reference":
        z = reference.conv(sources, weight, bias, geometry)
        return apply_gate(batch_norm_act(z, norm, activation, residual), gate)

    keep_layout = is_channels_last(weight) or all(is_channels_last(s.tensor) for s in sources)
    sources = [Source(channels_last(cast(x, dtype)), up, scale) for x, up, scale in sources]
    is_whole = len(sources) == 1 and not sources[0].upsample and not scales
    if (
        len(sources) == 1
        and sources[0].upsample
        and not scales
        and phases.applies(weight, geometry)
    ):
        stacked = filter_.phases or Filter(phases.phase_weight(weight))
        options = (
            None if bias is None else bias.repeat(4),
            phases.phase_geometry(weight),
            None,
            IDENTITY,
            None,
        )
        z = phases.interleave(convolve([Source(sources[0].tensor)], stacked, *options))
        return in_layout(
            apply_gate(batch_norm_act(z, norm, activation, residual), gate), keep_layout
        )
    if not is_whole and not geometry.is_pointwise(weight):
        sources = [Source(channels_last(reference.join(sources)))]
    elif scales:  # they go into the weight's columns, so no map is touched
        filter_ = Filter(weight := scale_columns(weight, sources))
        sources = [source._replace(scale=None) for source in sources]
    if geometry.groups > 1 and geometry.is_depthwise(weight):
        tail = norm, activation, residual, geometry.stride[0]
        y = depthwise_bn_act(sources[0].tensor, weight, bias, *tail)
        return in_layout(apply_gate(y, gate), keep_layout)
    if weight.dtype is not dtype:
        filter_ = Filter(weight := weight.to(dtype))
    kernels = OP.kernels(sources[0].tensor, sources, filter_, geometry)

    if needs_graph(*tensors) or (norm and norm.uses_batch_statistics):
        y = differentiable(kernels, sources, weight, bias, geometry)
        if norm or activation.kind != "none" or residual is not None:
            y = normalize(y, norm, activation, residual)
        return in_layout(y, keep_layout)

    epilogue = inference_epilogue(bias, norm, activation)
    epilogue = epilogue if gate is None else epilogue._replace(gate=gate)
    residual = None if residual is None else channels_last(residual)
    if kernels:
        y = kernels.forward(sources, filter_, geometry, epilogue, residual)
    elif norm_kernels := NORM_OP.kernels(sources[0].tensor):
        z = channels_last(reference.conv(sources, weight, None, geometry))
        y = norm_kernels.forward(z, epilogue, residual, z)
    else:
        y = batch_norm_act(
            reference.conv(sources, weight, bias, geometry), norm, activation, residual
        )
        y = apply_gate(y, gate)
    return in_layout(y, keep_layout)


def differentiable(
    kernels: ModuleType | None,
    sources: Sequence[Source],
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
) -> Tensor:
    """The conv alone, with gradients, of sources that were checked and have no scales."""
    if kernels is None:
        return reference.conv(sources, weight, bias, geometry)
    maps, upsampled, _ = zip(*sources, strict=True)
    return _Conv.apply(kernels, geometry, upsampled, weight, bias, *maps)


def pack_filter(weight: Tensor, groups: int = 1) -> Filter:
    """A snapshot of a weight that will not change again, which spares each call from packing it."""
    check_map("weight", weight)
    weight = weight.detach()
    if weight.is_cpu and (
        kernels := OP.kernels(weight, (), Filter(weight), Geometry(groups=groups))
    ):
        return kernels.pack(weight)
    return Filter(weight.contiguous(memory_format=torch.channels_last), packed_for="gpu")


def scale_columns(weight: Tensor, sources: Sequence[Source]) -> Tensor:
    one = weight.new_ones(())
    columns = [(one if scale is None else scale).expand(x.shape[1]) for x, _, scale in sources]
    return weight * torch.cat(columns).view(1, -1, 1, 1)


def _check(
    sources: Sequence[Source],
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    norm: Norm | None,
    residual: Tensor | None,
) -> torch.dtype:
    """Returns the dtype of the result."""
    first = sources[0].tensor
    check_map("x" if len(sources) == 1 else "x[0]", first)
    device, (dtype, dtypes) = first.device, matmul_dtypes(first)
    arguments.check(sources, weight, geometry, dtypes)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], device, dtypes)
    shape = arguments.output_shape(sources, weight, geometry)
    if norm:
        norm.check(shape, device, dtype)
    if residual is not None:
        check_tensor("residual", residual, shape, device, (dtype,))
    return dtype


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: ModuleType,
        geometry: Geometry,
        upsampled: tuple[bool, ...],
        weight: Tensor,
        bias: Tensor | None,
        *maps: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(weight, *maps)
        ctx.kernels, ctx.geometry, ctx.upsampled = kernels, geometry, upsampled
        sources = list(map(Source, maps, upsampled))
        return kernels.forward(sources, Filter(weight), geometry, Epilogue(bias=bias), None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *maps = ctx.saved_tensors
        of_weight, of_bias, *of_maps = ctx.needs_input_grad[3:]
        grad = channels_last(grad)
        # A 1×1 conv commutes with upsampling, whose gradient is a sum over each 2×2 square.
        coarse = F.avg_pool2d(grad, 2, divisor_override=1) if any(ctx.upsampled) else None
        columns = weight.split([x.shape[1] for x in maps], 1) if len(maps) > 1 else [weight]
        pairs = [
            ctx.kernels.backward(coarse if upsample else grad, x, w, ctx.geometry, of_x, of_weight)
            for x, upsample, w, of_x in zip(maps, ctx.upsampled, columns, of_maps, strict=True)
        ]
        grad_maps, grad_columns = zip(*pairs, strict=True)
        grad_weight = torch.cat(grad_columns, 1) if of_weight and len(maps) > 1 else grad_columns[0]
        grad_bias = grad.sum((0, 2, 3), dtype=torch.float32) if of_bias else None
        return None, None, None, grad_weight, grad_bias, *grad_maps
