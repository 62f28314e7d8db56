# mypy: disable-error-code="no-untyped-def"
"""The 1×1 conv of several sources. cuDNN runs every other conv, and all gradients."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.conv.arguments import Filter, Geometry, Source, output_shape
from agrikern.ops.conv.gradients import pytorch_gradients
from agrikern.ops.norm import Epilogue
from agrikern.ops.triton_common import (
    coarse_pixel,
    epilogue_args,
    finish_tile,
    gate_tile,
    load_norm,
    map_args,
    source_args,
    store_tile,
)
from agrikern.runtime.maps import new_map
from agrikern.runtime.triton_launch import ceil_div, is_ampere_or_newer, launch

backward = pytorch_gradients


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


def refusal(x: Tensor, sources: Sequence[Source], weight: Tensor, geometry: Geometry) -> str | None:
    if len(sources) == 1 and not sources[0].upsample:
        return "cuDNN runs convs of one source"
    return None if is_ampere_or_newer(x.device) else "tl.dot needs compute capability 8.0"


def forward(
    sources: Sequence[Source],
    filter_: Filter,
    geometry: Geometry,
    epilogue: Epilogue,
    residual: Tensor | None,
) -> Tensor:
    weight = filter_.weight.flatten(1).contiguous()
    out = new_map(weight, output_shape(sources, filter_.weight, geometry))
    batch, channels, height, width = out.shape
    pixels, (maps, strides, upsampled) = batch * height * width, source_args(sources)
    tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    # 64 × 64 tiles give P5 at batch 1 the most blocks that still feed the tensor cores.
    blocks = {"BLOCK_P": 64, "BLOCK_C": 64, "BLOCK_K": 64 if weight.element_size() == 2 else 16}
    launch(
        pointwise_kernel,
        (ceil_div(pixels, blocks["BLOCK_P"]) * ceil_div(channels, blocks["BLOCK_C"]),),
        out,
        *(maps, strides, tuple(x.shape[1] for x in maps)),
        *(
            weight,
            weight.shape[1],
            *map_args(residual),
            out,
            pixels,
            width,
            channels,
            epilogue.gate,
        ),
        UPSAMPLED=upsampled,
        PRECISION="tf32" if tf32 else "ieee",
        **epilogue_args(epilogue),
        **blocks,
    )
    return out
