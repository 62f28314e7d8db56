# mypy: disable-error-code="no-untyped-def"
"""Device functions that the Triton kernels share: tiles of a map, and the epilogue."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.activation import KINDS
from agrikern.ops.conv.arguments import Source
from agrikern.ops.norm import Epilogue
from agrikern.runtime.maps import pixel_stride

SILU = tl.constexpr(KINDS.index("silu"))
RELU = tl.constexpr(KINDS.index("relu"))
LEAKY_RELU = tl.constexpr(KINDS.index("leaky_relu"))
GELU = tl.constexpr(KINDS.index("gelu"))


def map_args(x: Tensor | None) -> tuple[Tensor | None, int | None]:
    """A map as kernels take it: its pointer and its pixel stride."""
    return (None, 0) if x is None else (x, pixel_stride(x))


def source_args(sources: Sequence[Source]) -> tuple[tuple[Tensor, ...], tuple[Any, ...], int]:
    """The sources' pointers and pixel strides, and a bit for each that is upsampled."""
    maps = tuple(source.tensor for source in sources)
    upsampled = sum(source.upsample << i for i, source in enumerate(sources))
    return maps, tuple(map(pixel_stride, maps)), upsampled


def contiguous(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def epilogue_args(epilogue: Epilogue) -> dict[str, Any]:
    """In the order in which every kernel takes them."""
    mean, var, weight, bias = map(contiguous, epilogue.tensors)
    activation = epilogue.activation
    scalars = {"eps": float(epilogue.eps), "slope": float(activation.slope), "ACT": activation.code}
    return {"mean": mean, "var": var, "weight": weight, "bias": bias, **scalars}


@triton.jit
def block_range(axis: tl.constexpr, BLOCK: tl.constexpr):
    """This program's indices along a grid axis, in 64 bits: a map may pass 2³¹ elements."""
    return tl.program_id(axis).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def image_span(area, span):
    """The image of this program's span, and the span's first pixel within it and its length."""
    spans = tl.cdiv(area, span)
    begin = tl.program_id(0) % spans * span
    return (tl.program_id(0) // spans).to(tl.int64), begin, tl.minimum(span, area - begin)


@triton.jit
def image_block(area, BLOCK: tl.constexpr):
    """The image of this program's block of pixels, their positions within it, and which exist."""
    image, begin, count = image_span(area, BLOCK)
    return image, begin + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < count


@triton.jit
def coarse_pixel(p, width):
    """Where pixel p reads an upsampled source. The height is even, so rows halve across images."""
    return p // width // 2 * (width // 2) + p % width // 2


@triton.jit
def load_tile(x, stride, p, c, mask):
    """[pixels, channels] in fp32, with zero where masked."""
    return tl.load(x + p[:, None] * stride + c[None, :], mask, other=0.0).to(tl.float32)


@triton.jit
def store_tile(out, stride, p, c, mask, value):
    tl.store(out + p[:, None] * stride + c[None, :], value.to(out.dtype.element_ty), mask)


@triton.jit
def load_vector(vector, c, channels, NEUTRAL: tl.constexpr):
    """[1, channels] in fp32."""
    if vector is None:
        value = tl.full(c.shape, NEUTRAL, tl.float32)
    else:
        value = tl.load(vector + c, c < channels, other=NEUTRAL).to(tl.float32)
    return value[None, :]


@triton.jit
def load_norm(mean, var, weight, bias, eps, c, channels):
    """u = (z − center) · rstd · gain + shift. Without a variance, eps is 0."""
    center = load_vector(mean, c, channels, 0.0)
    rstd = tl.div_rn(1.0, tl.sqrt_rn(load_vector(var, c, channels, 1.0) + eps))
    return center, rstd, load_vector(weight, c, channels, 1.0), load_vector(bias, c, channels, 0.0)


@triton.jit
def normal_cdf(u):
    return 0.5 + 0.5 * tl.erf(u * 0.70710678)


@triton.jit
def activate(u, slope, ACT: tl.constexpr):
    if ACT == SILU:
        u = u * tl.sigmoid(u)
    elif ACT == RELU:
        u = tl.where(u < 0, 0.0, u)  # tl.maximum would drop a NaN
    elif ACT == LEAKY_RELU:
        u = tl.where(u > 0, u, u * slope)
    elif ACT == GELU:
        u *= normal_cdf(u)
    return u


@triton.jit
def activation_gradient(u, g, slope, ACT: tl.constexpr):
    if ACT == SILU:
        s = tl.sigmoid(u)
        g = g * s * (1 + u * (1 - s))
    elif ACT == RELU:
        g = tl.where(u <= 0, 0.0, g)
    elif ACT == LEAKY_RELU:
        g = tl.where(u > 0, g, g * slope)
    elif ACT == GELU:
        g *= normal_cdf(u) + u * tl.exp(-0.5 * u * u) * 0.39894228
    return g


@triton.jit
def finish_tile(z, norm, slope, ACT: tl.constexpr, residual, residual_stride, p, c, mask):
    """act(norm(z)) + residual."""
    center, rstd, gain, shift = norm
    y = activate((z - center) * (rstd * gain) + shift, slope, ACT)
    if residual is not None:
        y += load_tile(residual, residual_stride, p, c, mask)
    return y


@triton.jit
def gate_tile(y, gate, c, channels):
    """NAM's y · σ((y − center) · scale + shift), from the three rows of `gate`."""
    if gate is not None:
        u = (y - load_vector(gate, c, channels, 0.0)) * load_vector(
            gate + channels, c, channels, 0.0
        )
        y *= tl.sigmoid(u + load_vector(gate + 2 * channels, c, channels, 0.0))
    return y
