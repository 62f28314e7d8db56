# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: E501
"""Flash attention along one line of pixels. The rows go first; a second launch carries each softmax
on down the columns, leaving out the pixel itself.

A line has `length` pixels, `step` apart. ALIGN_D is the alignment of q and k, and ALIGN that of the
maps as wide as v.
"""

import triton
import triton.language as tl

from agrikern.ops.triton_common import block_range, dot, load_tile, multiple_of, store_tile
from agrikern.ops.triton_vectors import sum_all


# fmt: off
@triton.jit
def first_pixel(line, length, step):
    return line.to(tl.int64) // step * step * length + line % step


@triton.jit
def load_line(x, stride, p, exists, c, channels):
    """[positions, channels] in the map's own dtype, for the tensor cores."""
    return tl.load(x + p[:, None] * stride + c[None, :], exists[:, None] & (c < channels)[None, :], other=0.0)


@triton.jit
def masked_logits(queries, keys, i, j, length, is_column, TF32: tl.constexpr):
    counts = (j < length)[None, :] & (tl.where(is_column != 0, i, -1)[:, None] != j[None, :])
    return tl.where(counts, dot(queries, tl.trans(keys), None, TF32), -float("inf"))


@triton.jit(do_not_specialize=["length", "step"])
def forward_kernel(q, k, v, residual, gamma, attended, of_rows, softmaxes, out,
                   q_stride, k_stride, v_stride, residual_stride, length, step, depth, channels,
                   KEEP: tl.constexpr, COLUMN: tl.constexpr, ALIGN_D: tl.constexpr, ALIGN: tl.constexpr, TF32: tl.constexpr,
                   BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_C: tl.constexpr):
    q_stride = multiple_of(q_stride, ALIGN_D)
    k_stride = multiple_of(k_stride, ALIGN_D)
    depth = multiple_of(depth, ALIGN_D)
    v_stride = multiple_of(v_stride, ALIGN)
    residual_stride = multiple_of(residual_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    blocks = tl.cdiv(length, BLOCK)
    first = first_pixel(tl.program_id(0) // blocks, length, step)
    i = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    p = first + i.to(tl.int64) * step
    d = tl.arange(0, BLOCK_D)
    c = block_range(1, BLOCK_C)
    mask = (i < length)[:, None] & (c < channels)[None, :]
    queries = load_line(q, q_stride, p, i < length, d, depth)
    if COLUMN:
        top = tl.load(of_rows + 2 * p, i < length, other=0.0)
        total = tl.load(of_rows + 2 * p + 1, i < length, other=1.0)
        o = load_tile(attended, channels, p, c, mask) * total[:, None]
    else:
        top = tl.full((BLOCK,), -float("inf"), tl.float32)
        total = tl.zeros((BLOCK,), tl.float32)
        o = tl.zeros((BLOCK, BLOCK_C), tl.float32)
    for offset in range(0, length, BLOCK):
        j = offset + tl.arange(0, BLOCK)
        others = first + j.to(tl.int64) * step
        logits = masked_logits(queries, load_line(k, k_stride, others, j < length, d, depth), i, j, length, COLUMN, TF32)
        higher = tl.maximum(top, tl.max(logits, 1))
        weights = tl.exp(logits - higher[:, None])
        carry = tl.exp(top - higher)
        values = load_line(v, v_stride, others, j < length, c, channels)
        o = dot(weights.to(values.dtype), values, o * carry[:, None], TF32)
        top = higher
        total = total * carry + tl.sum(weights, 1)
    o /= total[:, None]
    if tl.program_id(1) == 0:
        state = (softmaxes if COLUMN else of_rows) + 2 * p
        tl.store(state, top, i < length)
        tl.store(state + 1, total, i < length)
    if KEEP or not COLUMN:
        store_tile(attended, channels, p, c, mask, o)
    if COLUMN:
        if gamma is not None:
            o *= tl.load(gamma).to(tl.float32)
        if residual is not None:
            o += load_tile(residual, residual_stride, p, c, mask)
        store_tile(out, channels, p, c, mask, o)


@triton.jit(do_not_specialize=["pixels"])
def delta_kernel(grad, grad_stride, ALIGN: tl.constexpr, attended, narrow, deltas, partial, pixels, channels,
                 BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # δ = Σ grad · attended of each pixel, whose sum is γ's gradient. `narrow` gets grad in its own dtype.
    grad_stride = multiple_of(grad_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    p = block_range(0, BLOCK_P)
    sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for offset in range(0, channels, BLOCK_C):
        c = offset + tl.arange(0, BLOCK_C)
        mask = (p < pixels)[:, None] & (c < channels)[None, :]
        g = load_tile(grad, grad_stride, p, c, mask)
        sums += g * load_tile(attended, channels, p, c, mask)
        if narrow is not None:
            store_tile(narrow, channels, p, c, mask, g)
    delta = tl.sum(sums, 1)
    tl.store(deltas + p, delta, p < pixels)
    tl.store(partial + tl.program_id(0), tl.sum(delta, 0))


@triton.jit
def accumulate(term, out, carried, stride, p, exists, c, channels, is_first, is_last):
    """Adds to a sum that ends in `out`. Until then it is in `carried`, or without that in `out` too."""
    mask = exists[:, None] & (c < channels)[None, :]
    if carried is None:
        store_tile(out, stride, p, c, mask, term + load_tile(out, stride, p, c, mask & (is_first == 0)))
    else:
        total = term + load_tile(carried, stride, p, c, mask & (is_first == 0))
        store_tile(carried, stride, p, c, mask & (is_last == 0), total)
        store_tile(out, stride, p, c, mask & is_last, total)


@triton.jit(do_not_specialize=["length", "step", "is_column", "partials"])
def backward_kernel(grad, grad_stride, ALIGN: tl.constexpr, q, k, v, gamma, softmaxes, deltas, partial, grad_gamma,
                    grad_q, grad_k, grad_v, carried_q, carried_k, carried_v,
                    q_stride, k_stride, v_stride, grad_qk_stride, grad_v_stride, length, step, is_column, partials, depth, channels,
                    WHOLE: tl.constexpr, ALIGN_D: tl.constexpr, TF32: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_C: tl.constexpr):
    # dS = P ⊙ (g·vᵀ − δ), dq = γ·dS·k, dk = γ·dSᵀ·q and dv = γ·Pᵀ·g.
    # A program has a whole line, so it works out each score once and nothing is added from two places.
    q_stride = multiple_of(q_stride, ALIGN_D)
    k_stride = multiple_of(k_stride, ALIGN_D)
    grad_qk_stride = multiple_of(grad_qk_stride, ALIGN_D)
    depth = multiple_of(depth, ALIGN_D)
    grad_stride = multiple_of(grad_stride, ALIGN)
    v_stride = multiple_of(v_stride, ALIGN)
    grad_v_stride = multiple_of(grad_v_stride, ALIGN)
    channels = multiple_of(channels, ALIGN)
    scale = 1.0
    if gamma is not None:
        scale = tl.load(gamma).to(tl.float32)
        if tl.program_id(0) + is_column == 0:
            tl.store(grad_gamma, sum_all(partial, partials).to(grad_gamma.dtype.element_ty))
    first = first_pixel(tl.program_id(0), length, step)
    d = tl.arange(0, BLOCK_D)
    tiles = 1 if WHOLE else tl.cdiv(length, BLOCK)
    for pair in range(tiles * tiles):
        key_tile = pair // tiles
        query_tile = pair % tiles
        i = query_tile * BLOCK + tl.arange(0, BLOCK)
        j = key_tile * BLOCK + tl.arange(0, BLOCK)
        at_i = first + i.to(tl.int64) * step
        at_j = first + j.to(tl.int64) * step
        products = tl.zeros((BLOCK, BLOCK), tl.float32)
        for offset in range(0, channels, BLOCK_C):
            c = offset + tl.arange(0, BLOCK_C)
            values = load_line(v, v_stride, at_j, j < length, c, channels)
            products = dot(load_line(grad, grad_stride, at_i, i < length, c, channels), tl.trans(values), products, TF32)
        queries = load_line(q, q_stride, at_i, i < length, d, depth)
        keys = load_line(k, k_stride, at_j, j < length, d, depth)
        top = tl.load(softmaxes + 2 * at_i, i < length, other=float("inf"))
        share = 1 / tl.load(softmaxes + 2 * at_i + 1, i < length, other=1.0)
        weights = tl.exp(masked_logits(queries, keys, i, j, length, is_column, TF32) - top[:, None]) * share[:, None]
        ds = (weights * (products - tl.load(deltas + at_i, i < length, other=0.0)[:, None])).to(keys.dtype)
        rounded = weights.to(keys.dtype)
        opens = key_tile + is_column == 0
        closes = (key_tile == tiles - 1) & (is_column != 0)
        accumulate(scale * dot(ds, keys, None, TF32), grad_q, carried_q, grad_qk_stride, at_i, i < length, d, depth, opens, closes)
        opens = query_tile + is_column == 0
        closes = (query_tile == tiles - 1) & (is_column != 0)
        accumulate(scale * dot(tl.trans(ds), queries, None, TF32), grad_k, carried_k, grad_qk_stride, at_j, j < length, d, depth, opens, closes)
        # A second loop reads g again, from the cache, so that P and g·vᵀ need not share the registers.
        for offset in range(0, channels, BLOCK_C):
            c = offset + tl.arange(0, BLOCK_C)
            term = dot(tl.trans(rounded), load_line(grad, grad_stride, at_i, i < length, c, channels), None, TF32)
            accumulate(scale * term, grad_v, carried_v, grad_v_stride, at_j, j < length, c, channels, opens, closes)
        tl.debug_barrier()  # another thread may add to what this one stored


@triton.jit
def stack_kernel(parts, out, starts, sizes, total, ALIGN: tl.constexpr, BLOCK: tl.constexpr):
    # `out` has each part from its start on, and zeros between them.
    e = block_range(0, BLOCK)
    value = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(len(parts)):
        at = e - multiple_of(starts[i], ALIGN)
        value += tl.load(parts[i] + at, (at >= 0) & (at < multiple_of(sizes[i], ALIGN)), other=0.0).to(tl.float32)
    tl.store(out + e, value.to(out.dtype.element_ty), e < multiple_of(total, ALIGN))
# fmt: on
