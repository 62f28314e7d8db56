# mypy: disable-error-code="no-untyped-def"
"""The 1×1 conv of several sources, and of one where `freeze` has timed it faster than cuDNN."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.conv import pytorch
from agrikern.ops.conv.arguments import POINTWISE, Filter, Geometry, Source, output_shape
from agrikern.ops.layout import as_read, channels_last
from agrikern.ops.norm import Epilogue
from agrikern.ops.norm_act import gpu as norm_act
from agrikern.ops.triton_common import (
    coarse_pixel,
    epilogue_args,
    finish_tile,
    gate_tile,
    load_norm,
    store_tile,
)
from agrikern.runtime.maps import MapSpec
from agrikern.runtime.triton_launch import (
    MULTIPROCESSORS,
    BoundKernel,
    ceil_div,
    graph_seconds,
    is_ampere_or_newer,
)

backward = pytorch.backward


# fmt: off
@triton.jit(do_not_specialize=["pixels", "width"])
def pointwise_kernel(sources, strides, depths, filter_, filter_stride,
                     residual, residual_stride, out, pixels, width, channels, gate,
                     mean, var, weight, bias, eps, slope,
                     ACT: tl.constexpr, UPSAMPLED: tl.constexpr, PRECISION: tl.constexpr,
                     BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr):
    # z = Σ_sources source · filter[:, its columns]ᵀ. Bit i of UPSAMPLED belongs to source i.
    # Programs that share a block of pixels are neighbours, so they find it in L2.
    across = tl.cdiv(channels, BLOCK_C)
    p = (tl.program_id(0) // across).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)
    c = (tl.program_id(0) % across) * BLOCK_C + tl.arange(0, BLOCK_C)
    k = tl.arange(0, BLOCK_K)
    columns = filter_ + c[None, :] * filter_stride + k[:, None]
    z = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for i in tl.static_range(len(sources)):
        read = coarse_pixel(p, width) if UPSAMPLED >> i & 1 else p
        rows = sources[i] + read[:, None] * strides[i] + k[None, :]
        for first in range(0, depths[i], BLOCK_K):
            inside = first + k < depths[i]
            x = tl.load(rows + first, (p < pixels)[:, None] & inside[None, :], other=0.0)
            w = tl.load(columns + first, inside[:, None] & (c < channels)[None, :], other=0.0)
            z = tl.dot(x, w, z, input_precision=PRECISION)
        columns += depths[i]
    mask = (p < pixels)[:, None] & (c < channels)[None, :]
    norm = load_norm(mean, var, weight, bias, eps, c, channels)
    y = finish_tile(z, norm, slope, ACT, residual, residual_stride, p, c, mask)
    store_tile(out, channels, p, c, mask, gate_tile(y, gate, c, channels))
# fmt: on


_beats_cudnn: dict[tuple[object, ...], bool] = {}


def refusal(
    x: Tensor, sources: Sequence[Source], filter_: Filter, geometry: Geometry
) -> str | None:
    if not is_ampere_or_newer(x.device):
        return "tl.dot needs compute capability 8.0"
    if len(sources) > 1 or sources[0].upsample:
        return None
    is_frozen = filter_.packed_for == "gpu" and geometry.is_pointwise(filter_.weight)
    return None if is_frozen and _is_faster(x, filter_) else "cuDNN runs convs of one source"


def _is_faster(x: Tensor, filter_: Filter) -> bool:
    """Than cuDNN and an epilogue. Timed once per filter shape and power of two of pixels."""
    if torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic:
        return False
    key = x.device, x.dtype, filter_.weight.shape, x.numel().bit_length()
    if key not in _beats_cudnn and x.is_cuda and not torch.cuda.is_current_stream_capturing():
        weight = filter_.weight
        epilogue = Epilogue(bias=x.new_zeros(len(weight)), activation=Activation("silu"))
        spec, convert = as_read(x, weight.dtype)
        x = convert(x) if convert else x
        out = spec.dense(output_shape([Source(x)], weight, POINTWISE))
        with_triton = bind_forward([(spec, False)], filter_, POINTWISE, None, out)
        finish = norm_act.bind_forward(out, None, out)

        def with_cudnn() -> None:
            z = channels_last(F.conv2d(x, weight))
            finish(z, epilogue, None, z)

        with torch.cuda.device(x.device), torch.no_grad():
            ours = graph_seconds(lambda: with_triton([x], weight, epilogue, None))
            _beats_cudnn[key] = ours < graph_seconds(with_cudnn)
    return _beats_cudnn.get(key, False)


def bind_forward(
    sources: Sequence[tuple[MapSpec, bool]],
    filter_: Filter,
    geometry: Geometry,
    residual_spec: MapSpec | None,
    out_spec: MapSpec,
) -> Callable[..., Tensor]:
    batch, channels, height, width = out_spec.shape
    pixels = batch * height * width
    tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    # P5 at batch 1 has too few pixels to fill a card with tiles of 64 × 64.
    is_small = ceil_div(pixels, 64) * ceil_div(channels, 64) < MULTIPROCESSORS
    tile_pixels = 16 if is_small else 64
    new_output = out_spec.allocator()
    multiply = BoundKernel(
        pointwise_kernel,
        (ceil_div(pixels, tile_pixels) * ceil_div(channels, 64),),
        out_spec.device,
        strides=tuple(spec.stride for spec, _ in sources),
        depths=tuple(spec.shape[1] for spec, _ in sources),
        filter_stride=filter_.weight.shape[1],
        residual_stride=residual_spec.stride if residual_spec else 0,
        pixels=pixels,
        width=width,
        channels=channels,
        UPSAMPLED=sum(upsample << i for i, (_, upsample) in enumerate(sources)),
        PRECISION="tf32" if tf32 else "ieee",
        BLOCK_P=tile_pixels,
        BLOCK_C=64,
        BLOCK_K=64 if out_spec.dtype.itemsize == 2 else 16,
    )

    def forward(
        maps: Sequence[Tensor], weight: Tensor, epilogue: Epilogue, residual: Tensor | None
    ) -> Tensor:
        out = new_output()
        multiply(
            tuple(maps),
            weight.contiguous(),
            residual,
            out,
            epilogue.gate,
            *epilogue_args(epilogue).values(),
        )
        return out

    return forward
