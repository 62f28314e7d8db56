"""Reduces any conv call to a dense or a depthwise one, of sources that kernels read in place."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.conv import phases, reference
from agrikern.ops.conv.arguments import FIRST_MAP, RESIDUAL, ConvArguments, Filter, Source
from agrikern.ops.conv.dense import pack_filter, plan_dense
from agrikern.ops.conv.two_passes import has_second_pass
from agrikern.ops.depthwise import plan_depthwise
from agrikern.ops.norm import with_operands
from agrikern.ops.norm_act import NormAct, adding_afterwards, fits
from agrikern.ops.operation import Run
from agrikern.runtime.backend import backend_for, needs_graph
from agrikern.runtime.maps import MapSpec, matmul_dtypes


def plan_conv(call: ConvArguments) -> Run | None:
    first, *others = call.sources
    weight = call.filter.weight
    if not fits(call.residual, call.result_shape, matmul_dtypes(first.tensor)[0], weight.device):
        return adding_afterwards(plan_conv(replace(call, residual=None)), RESIDUAL, call.add)
    has_scales = any(source.scale is not None for source in call.sources)
    if call.geometry.is_pointwise(weight):
        return _with_scaled_weight(call) if has_scales else plan_dense(call)
    if first.upsample and not (others or has_scales) and phases.applies(weight, call.geometry):
        return _on_the_coarse_map(call)
    if first.upsample or others or has_scales:
        return _after_joining(call)
    return plan_depthwise(call) if call.geometry.is_depthwise(weight) else plan_dense(call)


def _sample(like: Tensor, shape: Sequence[int], *causes: object) -> Tensor:
    """Stands for a channels-last intermediate while the op that reads it is planned."""
    spec = MapSpec(tuple(shape), matmul_dtypes(like)[0], like.device, shape[1])
    return spec.allocator()().requires_grad_(needs_graph(*causes))


def _scale_columns(weight: Tensor, widths: Sequence[int], scales: Sequence[Any]) -> Tensor:
    columns = [
        (weight.new_ones(()) if scale is None else scale).expand(width)
        for width, scale in zip(widths, scales, strict=True)
    ]
    return weight * torch.cat(columns).view(1, -1, 1, 1)


def _with_scaled_weight(call: ConvArguments) -> Run | None:
    """The scales go into the weight's columns, so no map is touched."""
    widths = [source.tensor.shape[1] for source in call.sources]
    scales = [source.scale for source in call.sources]
    scaled = _scale_columns(call.filter.weight, widths, scales)
    is_constant = call.has_constant_scales
    snapshot = scaled.to(call.filter.weight.dtype) if is_constant else None
    run = plan_dense(
        replace(
            call,
            sources=[source._replace(scale=None) for source in call.sources],
            filter=Filter(scaled) if snapshot is None else pack_filter(snapshot),
        )
    )
    if run is None:
        return None
    first_scale = FIRST_MAP + 2 * len(widths)
    if snapshot is not None:
        return lambda _, *operands: run(snapshot, *operands[: first_scale - 1])
    is_scaled = [scale is not None for scale in scales]

    def scale_and_run(*operands: Any) -> Any:
        given = iter(operands[first_scale:])
        live = [next(given) if present else None for present in is_scaled]
        return run(_scale_columns(operands[0], widths, live), *operands[1:first_scale])

    return scale_and_run


def _after_joining(call: ConvArguments) -> Run | None:
    first = call.sources[0]
    channels = sum(source.tensor.shape[1] for source in call.sources)
    shape = (len(first.tensor), channels, *first.size)
    sample = _sample(first.tensor, shape, *call.operands()[FIRST_MAP:])
    run = plan_conv(replace(call, sources=[Source(sample)], recipes=()))
    if run is None:
        return None
    template = call.blank()
    dtype = sample.dtype

    def join_and_run(*operands: Any) -> Any:
        x = reference.join(template.sources_among(operands))
        ready = x.to(dtype).contiguous(memory_format=torch.channels_last)
        return run(*operands[:FIRST_MAP], ready, None)

    return join_and_run


def _on_the_coarse_map(call: ConvArguments) -> Run | None:
    x = call.sources[0].tensor
    if backend_for(x) == "reference":
        return None
    stacked = call.filter.phases or Filter(phases.phase_weight(call.filter.weight))
    coarse = ConvArguments(
        sources=[Source(x)],
        filter=stacked,
        bias=None if call.bias is None else call.bias.repeat(4),
        geometry=phases.phase_geometry(call.filter.weight),
        recipes=call.recipes,
    )
    convolve = plan_dense(coarse) or partial(reference.conv_bn_act, coarse.blank())
    z = _sample(x, call.result_shape, x, call.filter.weight, call.bias)
    tail = NormAct(z, call.norm, call.activation, call.residual, returns_recipe=call.returns_recipe)
    finish = None
    if has_second_pass(call):
        settings = with_operands(call.norm, None, None, None, None, None)
        finish = tail.plan() or NormAct(torch.empty(0), settings, call.activation).reference
    snapshot = call.filter.phases

    def run(weight: Tensor, bias: Any, residual: Any, gate: None, *rest: Any) -> Any:
        *norm, x, recipe = rest
        taps = snapshot.weight if snapshot else phases.phase_weight(weight)
        biases = None if bias is None else bias.repeat(4)
        z = phases.interleave(convolve(taps, biases, *[None] * (FIRST_MAP - 2), x, recipe))
        return finish(z, residual, *norm, None) if finish else z

    return run
