# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""Each reduction is two launches: partial sums over spans of pixels, then one program a channel,
which adds them in a fixed order and works out that channel's coefficients. So the kernels that
stream maps in training take no square root and divide nothing."""

import triton
import triton.language as tl

from agrikern.ops.triton_common import (
    activation_gradient,
    block_range,
    finish_tile,
    gate_tile,
    load_norm,
    load_tile,
    load_vector,
    multiple_of,
    store_tile,
)

STAGES = tl.constexpr(3)  # tiles in flight in a reduction; with one, it runs at half the copy rate


# fmt: off
@triton.jit
def map_tile(pixels, channels, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    """This program's pixels, channels and mask. Programs that share pixels are neighbours."""
    across = tl.cdiv(channels, BLOCK_C)
    p = (tl.program_id(0) // across).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)
    c = tl.program_id(0) % across * BLOCK_C + tl.arange(0, BLOCK_C)
    return p, c, (p < pixels)[:, None] & (c < channels)[None, :]


@triton.jit
def span_of(pixels, span):
    """The first pixel of this program's span, and its length."""
    begin = tl.program_id(1).to(tl.int64) * span
    return begin, tl.minimum(span, pixels - begin).to(tl.int32)


@triton.jit
def store_part(partial, first, second, c, channels):
    """Into [2, channels, spans]."""
    at = partial + c * tl.num_programs(1) + tl.program_id(1)
    tl.store(at, first, c < channels)
    tl.store(at + channels * tl.num_programs(1), second, c < channels)


@triton.jit
def load_parts(partial, i, parts, channels):
    """This program's channel of [2, channels, parts]."""
    c = tl.program_id(0).to(tl.int64)
    return tl.load(partial + c * parts + i, i < parts, other=0.0), tl.load(partial + (channels + c) * parts + i, i < parts, other=0.0)


@triton.jit
def channel_gain(weight):
    gain = 1.0
    if weight is not None:
        gain = tl.load(weight + tl.program_id(0)).to(tl.float32)
    return gain


@triton.jit(do_not_specialize=["pixels", "span"])
def moments_kernel(z, z_stride, partial, pixels, span, channels,
                   ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # partial[:, c, span] = (mean, Σ(z − mean)²). Sums are about the span's first pixel, so that a
    # large mean does not cancel the variance.
    channels = multiple_of(channels, ALIGN)
    z_stride = multiple_of(z_stride, ALIGN)
    begin, count = span_of(pixels, span)
    rows = tl.arange(0, BLOCK_P)
    c = block_range(0, BLOCK_C)
    pivot = tl.load(z + begin * z_stride + c, c < channels, other=0.0).to(tl.float32)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in tl.range(0, count, BLOCK_P, num_stages=STAGES):
        mask = (offset + rows < count)[:, None] & (c < channels)[None, :]
        d = tl.where(mask, load_tile(z, z_stride, begin + offset + rows, c, mask) - pivot[None, :], 0.0)
        sums += d
        squares += d * d
    total = tl.sum(sums, 0)
    store_part(partial, pivot + total / count, tl.sum(squares, 0) - total * total / count, c, channels)


@triton.jit
def move_towards(running, value, momentum):
    old = tl.load(running).to(tl.float32)
    tl.debug_barrier()  # every thread loads it, and one stores it
    tl.store(running, (old + momentum * (value - old)).to(running.dtype.element_ty))


@triton.jit(do_not_specialize=["parts", "group_pixels", "span", "pixels"])
def table_kernel(partial, table, running_mean, running_var, batches, weight,
                 parts, group_pixels, span, pixels, momentum, eps, BLOCK: tl.constexpr):
    # table[:, c] = (mean, variance, unbiased variance, weight / √(variance + eps))
    # Σ(z − origin)² = Σ_parts [squares + count · (part's mean − origin)²]
    c = tl.program_id(0)
    channels = tl.num_programs(0)
    origin = tl.load(partial + c.to(tl.int64) * parts)
    sums = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for begin in range(0, parts, BLOCK):
        i = begin + tl.arange(0, BLOCK)
        means, spreads = load_parts(partial, i, parts, channels)
        counts = tl.minimum(group_pixels - i % tl.cdiv(group_pixels, span) * span, span).to(tl.float32)
        d = tl.where(i < parts, means - origin, 0.0)
        sums += counts * d
        squares += spreads + counts * d * d
    offset = tl.sum(sums) / pixels
    var = tl.sum(squares) / pixels - offset * offset
    var = tl.where(var < 0, 0.0, var)  # tl.maximum would drop a NaN
    unbiased_var = var * (pixels / (pixels - 1.0))
    tl.store(table + c, origin + offset)
    tl.store(table + channels + c, var)
    tl.store(table + 2 * channels + c, unbiased_var)
    tl.store(table + 3 * channels + c, channel_gain(weight) * tl.rsqrt(var + eps))
    if running_mean is not None:
        move_towards(running_mean + c, origin + offset, momentum)
        move_towards(running_var + c, unbiased_var, momentum)
        if c == 0:
            tl.atomic_add(batches, 1, sem="relaxed")


@triton.jit(do_not_specialize=["pixels"])
def forward_kernel(z, z_stride, residual, residual_stride, out, out_stride, pixels, channels, gate,
                   mean, var, weight, bias, eps, slope, ACT: tl.constexpr,
                   ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    channels = multiple_of(channels, ALIGN)
    p, c, mask = map_tile(pixels, channels, BLOCK_P, BLOCK_C)
    value = load_tile(z, multiple_of(z_stride, ALIGN), p, c, mask)
    norm = load_norm(mean, var, weight, bias, eps, c, channels)
    y = finish_tile(value, norm, slope, ACT, residual, multiple_of(residual_stride, ALIGN), p, c, mask)
    store_tile(out, multiple_of(out_stride, ALIGN), p, c, mask, gate_tile(y, gate, c, channels))


@triton.jit
def through_activation(g, value, norm, slope, ACT: tl.constexpr, GATED: tl.constexpr):
    """g · act′(u); z − mean; and what reaches z past NAM's gate σ(u)."""
    center, rstd, gain, shift = norm
    u = (value - center) * (rstd * gain) + shift
    if GATED:
        direct = g * tl.sigmoid(u)
        g = direct * value * (1 - tl.sigmoid(u))
    else:
        direct = 0.0
        g = activation_gradient(u, g, slope, ACT)
    return g, value - center, direct


@triton.jit(do_not_specialize=["pixels", "span"])
def gradient_sums_kernel(grad, grad_stride, z, z_stride, partial, pixels, span, channels,
                         mean, var, weight, bias, eps, slope, ACT: tl.constexpr, ALIGN: tl.constexpr,
                         GATED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # partial[:, c, span] = (Σg·(z − mean), Σg), with g = grad · act′. Without z, g is grad.
    channels = multiple_of(channels, ALIGN)
    begin, count = span_of(pixels, span)
    rows = tl.arange(0, BLOCK_P)
    c = block_range(0, BLOCK_C)
    norm = load_norm(mean, var, weight, bias, eps, c, channels)
    moments = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in tl.range(0, count, BLOCK_P, num_stages=STAGES):
        p = begin + offset + rows
        mask = (offset + rows < count)[:, None] & (c < channels)[None, :]
        g = load_tile(grad, multiple_of(grad_stride, ALIGN), p, c, mask)
        if z is not None:
            value = load_tile(z, multiple_of(z_stride, ALIGN), p, c, mask)
            g, centered, _ = through_activation(g, value, norm, slope, ACT, GATED)
            moments += g * centered
        sums += g
    store_part(partial, tl.sum(moments, 0), tl.sum(sums, 0), c, channels)


@triton.jit(do_not_specialize=["parts", "pixels"])
def coefficients_kernel(partial, grads, coefficients, var, weight, eps, parts, pixels, BLOCK: tl.constexpr):
    # grads[:, c] = (dγ, dβ). With batch statistics, dz = γ·rstd·(g − mean(g) − ẑ·mean(g·ẑ)), which
    # is γ·rstd·g + b·(z − mean) + d for coefficients[:, c] = (b, d).
    c = tl.program_id(0)
    channels = tl.num_programs(0)
    moments = tl.zeros((BLOCK,), tl.float32)
    sums = tl.zeros((BLOCK,), tl.float32)
    for begin in range(0, parts, BLOCK):
        part_moments, part_sums = load_parts(partial, begin + tl.arange(0, BLOCK), parts, channels)
        moments += part_moments
        sums += part_sums
    rstd = 1.0
    if var is not None:
        rstd = tl.rsqrt(tl.load(var + c).to(tl.float32) + eps)
    grad_weight = tl.sum(moments) * rstd
    grad_bias = tl.sum(sums)
    tl.store(grads + c, grad_weight.to(grads.dtype.element_ty))
    tl.store(grads + channels + c, grad_bias.to(grads.dtype.element_ty))
    if coefficients is not None:
        share = -channel_gain(weight) * rstd / pixels
        tl.store(coefficients + c, share * rstd * grad_weight)
        tl.store(coefficients + channels + c, share * grad_bias)


@triton.jit(do_not_specialize=["pixels"])
def backward_kernel(grad, grad_stride, z, z_stride, coefficients, grad_z, pixels, channels,
                    mean, var, weight, bias, eps, slope, ACT: tl.constexpr, ALIGN: tl.constexpr,
                    GATED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # dz = γ·rstd·g + b·(z − mean) + d. Running statistics have no b and d.
    channels = multiple_of(channels, ALIGN)
    p, c, mask = map_tile(pixels, channels, BLOCK_P, BLOCK_C)
    g = load_tile(grad, multiple_of(grad_stride, ALIGN), p, c, mask)
    value = load_tile(z, multiple_of(z_stride, ALIGN), p, c, mask)
    norm = load_norm(mean, var, weight, bias, eps, c, channels)
    g, centered, direct = through_activation(g, value, norm, slope, ACT, GATED)
    _, rstd, gain, _ = norm
    g *= rstd * gain
    if GATED:
        g += direct
    if coefficients is not None:
        g += centered * load_vector(coefficients, c, channels, 0.0) + load_vector(coefficients + channels, c, channels, 0.0)
    store_tile(grad_z, channels, p, c, mask, g)
# fmt: on
