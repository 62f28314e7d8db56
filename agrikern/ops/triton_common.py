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
from agrikern.runtime.maps import MapSpec, pixel_stride
from agrikern.runtime.triton_launch import card_of

SILU = tl.constexpr(KINDS.index("silu"))
RELU = tl.constexpr(KINDS.index("relu"))
LEAKY_RELU = tl.constexpr(KINDS.index("leaky_relu"))
GELU = tl.constexpr(KINDS.index("gelu"))
RELU6 = tl.constexpr(KINDS.index("relu6"))
HARDSIGMOID = tl.constexpr(KINDS.index("hardsigmoid"))
HARDSWISH = tl.constexpr(KINDS.index("hardswish"))
MISH = tl.constexpr(KINDS.index("mish"))
TANH_SILU = tl.constexpr(len(KINDS))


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


def epilogue_args(epilogue: Epilogue, approximate: bool = False) -> dict[str, Any]:
    """In the order in which every kernel takes them. `approximate` is from `may_approximate`."""
    mean, var, weight, bias = map(contiguous, epilogue.tensors)
    if epilogue.scale is not None:
        var = None
        weight = epilogue.scale
    activation = epilogue.activation
    code = TANH_SILU.value if approximate and activation.kind == "silu" else activation.code
    scalars = {"eps": float(epilogue.eps), "slope": float(activation.slope), "ACT": code}
    return {"mean": mean, "var": var, "weight": weight, "bias": bias, **scalars}


def may_approximate(out: MapSpec) -> bool:
    """Whether SiLU may use tanh.approx, whose relative error of 2⁻¹¹ is half precision's own."""
    is_compiled = not triton.knobs.runtime.interpret
    return is_compiled and out.dtype.itemsize == 2 and card_of(out.device).capability >= (7, 5)


@triton.jit
def multiple_of(n, ALIGN: tl.constexpr):
    """n, which ALIGN divides. Triton itself notes only multiples of 16, and would load maps of 8,
    24 or 40 channels one value at a time."""
    if ALIGN > 1:
        n = n // ALIGN * ALIGN
    return n


@triton.jit
def round_to_tf32(x):
    """To nearest, as cuDNN does. Tensor cores would truncate, which biases every product."""
    bits = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)  # a NaN could carry into its sign


@triton.jit
def dot(a, b, total, TF32: tl.constexpr):
    """total + a · b. Without TF32, fp32 operands keep all their bits."""
    if TF32:
        total = tl.dot(round_to_tf32(a), round_to_tf32(b), total, input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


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
    """u = (z − center) · rstd · gain + shift. Without a variance, rstd is 1."""
    center = load_vector(mean, c, channels, 0.0)
    rstd = load_vector(var, c, channels, 1.0)
    if var is not None:
        rstd = tl.rsqrt(rstd + eps)
    return center, rstd, load_vector(weight, c, channels, 1.0), load_vector(bias, c, channels, 0.0)


@triton.jit
def normal_cdf(u):
    return 0.5 + 0.5 * tl.erf(u * 0.70710678)


@triton.jit
def logistic(u, ACT: tl.constexpr):
    if ACT == TANH_SILU:  # one special-function instruction, for an exponential and a division
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [0.5 * u], tl.float32, is_pure=True, pack=1
        )
        s = 0.5 + 0.5 * tanh
    else:
        s = tl.sigmoid(u)
    return s


@triton.jit
def relu6(u):
    return tl.where(u < 0, 0.0, tl.where(u > 6, 6.0, u))


@triton.jit
def tanh_of_softplus(u):
    e = tl.exp(tl.minimum(u, 20.0))
    n = e * (e + 2)
    return n / (n + 2)


@triton.jit
def activate(u, slope, ACT: tl.constexpr):
    if ACT == SILU or ACT == TANH_SILU:  # noqa: SIM109 (Triton has no `in`)
        u = u * logistic(u, ACT)
    elif ACT == RELU:
        u = tl.where(u < 0, 0.0, u)  # tl.maximum would drop a NaN
    elif ACT == LEAKY_RELU:
        u = tl.where(u > 0, u, u * slope)
    elif ACT == GELU:
        u *= normal_cdf(u)
    elif ACT == RELU6:
        u = relu6(u)
    elif ACT == HARDSIGMOID:
        u = relu6(u + 3) * (1 / 6)
    elif ACT == HARDSWISH:
        u *= relu6(u + 3) * (1 / 6)
    elif ACT == MISH:
        u *= tanh_of_softplus(u)
    return u


@triton.jit
def activation_gradient(u, g, slope, ACT: tl.constexpr):
    if ACT == SILU or ACT == TANH_SILU:  # noqa: SIM109 (Triton has no `in`)
        s = logistic(u, ACT)
        g = g * s * (1 + u * (1 - s))
    elif ACT == RELU:
        g = tl.where(u <= 0, 0.0, g)
    elif ACT == LEAKY_RELU:
        g = tl.where(u > 0, g, g * slope)
    elif ACT == GELU:
        g *= normal_cdf(u) + u * tl.exp(-0.5 * u * u) * 0.39894228
    elif ACT == RELU6:
        g = tl.where((u <= 0) | (u >= 6), 0.0, g)
    elif ACT == HARDSIGMOID:
        g = tl.where(tl.abs(u) < 3, g * (1 / 6), 0.0)
    elif ACT == HARDSWISH:
        g = tl.where(u <= -3, 0.0, tl.where(u < 3, g * (u * (1 / 3) + 0.5), g))
    elif ACT == MISH:
        t = tanh_of_softplus(u)
        g *= t + u * tl.sigmoid(u) * (1 - t * t)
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
