"""Moves maps between NCHW and channels-last. Both directions are differentiable."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from agrikern.runtime import internals, native
from agrikern.runtime.backend import backend_for, needs_graph, needs_reference
from agrikern.runtime.maps import (
    MapSpec,
    cast,
    is_channels_last,
    new_map,
    new_nchw,
    pixel_stride,
)


def channels_last(x: Tensor) -> Tensor:
    """`x` itself if kernels can read it in place, and otherwise a channels-last copy."""
    if x.is_contiguous(memory_format=torch.channels_last) or pixel_stride(x) is not None:
        return x
    if x.is_contiguous() and native.serves(x):
        return _Transpose.apply(x) if needs_graph(x) else _transpose(x)
    return x.contiguous(memory_format=torch.channels_last)


def as_read(x: Any, dtype: torch.dtype) -> tuple[Any, Callable[[Tensor], Tensor] | None]:
    """How a kernel of this dtype sees maps like x, and what converts them if they need that.

    The first is a MapSpec. Both are None if x is.
    """
    if x is None:
        return None, None
    stride = pixel_stride(x)
    spec = MapSpec(tuple(x.shape), dtype, x.device, stride or x.shape[1])
    if stride is not None and x.dtype is dtype:
        return spec, None
    return spec.dense(), lambda x: channels_last(cast(x, dtype))


def _is_nchw(x: Tensor) -> bool:
    return x.is_contiguous() and pixel_stride(x) is None


def is_nchw_on_cpu(x: Tensor) -> bool:
    """Whether a gate's kernels take x as it is, and answer in NCHW."""
    return _is_nchw(x) and backend_for(x) == "cpu"


def nchw_fallback_reason(x: Tensor) -> str | None:
    """For an op of one light pass: the reason to leave an NCHW input to PyTorch at inference."""
    return "converting from NCHW and back costs more than fusing saves" if _is_nchw(x) else None


def in_layout(x: Tensor, keep_channels_last: bool) -> Tensor:
    """A kernel's result in the layout that PyTorch would have given."""
    if keep_channels_last or x.is_contiguous():
        return x
    if pixel_stride(x) is not None and native.serves(x):
        return _Transpose.apply(x) if needs_graph(x) else _transpose(x)
    return x.contiguous()


def like_layout(y: Tensor, x: Tensor) -> Tensor:
    """For plain code: a channels-last y in the layout of x. A tracer picks its own layouts."""
    return y if needs_reference(x) or is_channels_last(x) else y.contiguous()


def _transpose(x: Tensor) -> Tensor:
    """A copy in the other layout. PyTorch's strided copy is scalar on the CPU."""
    size = x.numel()
    dtype = x.dtype
    if x.is_contiguous():
        out = new_map(x)
        native.call("planes_to_map", native.dense(x, size, dtype), native.view(out, dtype))
    else:
        out = new_nchw(x)
        native.call("map_to_planes", native.view(x, dtype), native.dense(out, size, dtype))
    return out


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.was_planar = x.is_contiguous()
        return _transpose(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if internals.is_batched(grad):
            return grad
        return in_layout(grad, keep_channels_last=False) if ctx.was_planar else channels_last(grad)
