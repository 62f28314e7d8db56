# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""Weight standardisation in Triton, with a program for each output channel.

A filter is its pointer and its `steps`, between input channels and between taps.
"""

import triton
import triton.language as tl

from agrikern.ops.atrous.reference import STANDARD_EPS

EPS = tl.constexpr(STANDARD_EPS)


# fmt: off
@triton.jit
def filter_tile(filter_, steps, start, inputs, taps, BLOCK_I: tl.constexpr, BLOCK_T: tl.constexpr):
    """Pointers to [input channels, taps], and which exist."""
    i = start + tl.arange(0, BLOCK_I)[:, None]
    tap = tl.arange(0, BLOCK_T)[None, :]
    return filter_ + tl.program_id(0).to(tl.int64) * inputs * taps + i * steps[0] + tap * steps[1], (i < inputs) & (tap < taps)


@triton.jit
def load_filter(filter_, steps, center, start, inputs, taps, BLOCK_I: tl.constexpr, BLOCK_T: tl.constexpr):
    """Less `center`, in fp32, and zero past its end."""
    at, mask = filter_tile(filter_, steps, start, inputs, taps, BLOCK_I, BLOCK_T)
    return tl.where(mask, tl.load(at, mask, other=0.0).to(tl.float32) - center, 0.0)


@triton.jit
def store_filter(filter_, steps, value, start, inputs, taps):
    at, mask = filter_tile(filter_, steps, start, inputs, taps, value.shape[0], value.shape[1])
    tl.store(at, value.to(filter_.dtype.element_ty), mask)


@triton.jit
def standardize_kernel(weight, weight_steps, difference, difference_steps, gamma, beta, near, far, moments, out_steps, inputs, taps,
                       BLOCK_I: tl.constexpr, BLOCK_T: tl.constexpr):
    o = tl.program_id(0)
    sums = tl.zeros((BLOCK_I, BLOCK_T), tl.float32)
    squares = tl.zeros((BLOCK_I, BLOCK_T), tl.float32)
    for start in range(0, inputs, BLOCK_I):
        sums += load_filter(weight, weight_steps, 0.0, start, inputs, taps, BLOCK_I, BLOCK_T)
    mean = tl.sum(sums) / (inputs * taps)
    for start in range(0, inputs, BLOCK_I):
        centered = load_filter(weight, weight_steps, mean, start, inputs, taps, BLOCK_I, BLOCK_T)
        squares += centered * centered
    rstd = tl.rsqrt(tl.sum(squares) / (inputs * taps - 1) + EPS)
    tl.store(moments + 2 * o, mean)
    tl.store(moments + 2 * o + 1, rstd)
    scale = rstd * tl.load(gamma + o).to(tl.float32)
    shift = tl.load(beta + o).to(tl.float32)
    for start in range(0, inputs, BLOCK_I):
        standard = load_filter(weight, weight_steps, mean, start, inputs, taps, BLOCK_I, BLOCK_T) * scale + shift
        added = load_filter(difference, difference_steps, 0.0, start, inputs, taps, BLOCK_I, BLOCK_T)
        store_filter(near, out_steps, standard, start, inputs, taps)
        store_filter(far, out_steps, standard + added, start, inputs, taps)


@triton.jit
def standardize_backward_kernel(grad_near, near_steps, grad_far, far_steps, weight, weight_steps, gamma, moments, grad_weight, grad_difference,
                                inputs, taps, BLOCK_I: tl.constexpr, BLOCK_T: tl.constexpr):
    # dW = γ·rstd·(g − mean(g) − ŵ·Σ(g·ŵ) / (n − 1)), with g = grad_near + grad_far. Both results have the weight's steps.
    o = tl.program_id(0)
    mean = tl.load(moments + 2 * o)
    rstd = tl.load(moments + 2 * o + 1)
    sums = tl.zeros((BLOCK_I, BLOCK_T), tl.float32)
    products = tl.zeros((BLOCK_I, BLOCK_T), tl.float32)
    for start in range(0, inputs, BLOCK_I):
        g = load_filter(grad_near, near_steps, 0.0, start, inputs, taps, BLOCK_I, BLOCK_T)
        g += load_filter(grad_far, far_steps, 0.0, start, inputs, taps, BLOCK_I, BLOCK_T)
        sums += g
        products += g * load_filter(weight, weight_steps, mean, start, inputs, taps, BLOCK_I, BLOCK_T)
    offset = tl.sum(sums) / (inputs * taps)
    slope = tl.sum(products) * rstd * rstd / (inputs * taps - 1)
    scale = rstd * tl.load(gamma + o).to(tl.float32)
    for start in range(0, inputs, BLOCK_I):
        of_far = load_filter(grad_far, far_steps, 0.0, start, inputs, taps, BLOCK_I, BLOCK_T)
        g = load_filter(grad_near, near_steps, offset, start, inputs, taps, BLOCK_I, BLOCK_T) + of_far
        centered = load_filter(weight, weight_steps, mean, start, inputs, taps, BLOCK_I, BLOCK_T)
        store_filter(grad_weight, weight_steps, scale * (g - centered * slope), start, inputs, taps)
        store_filter(grad_difference, weight_steps, of_far, start, inputs, taps)
# fmt: on
