# mypy: disable-error-code="no-untyped-def"
"""The passes between cuBLAS's matmuls. A program holds all the codewords of a few pixels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.triton_common import block_range, load_tile, load_vector, map_args, store_tile
from agrikern.runtime.triton_launch import ceil_div, launch, power_of_two

MAX_CODES = 512
BLOCK_C = 64


# fmt: off
@triton.jit(do_not_specialize=["pixels"])
def assign_kernel(x, x_stride, code_norms, scale, distances, weights, pixels, channels, codes,
                  BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr):
    p = block_range(0, BLOCK_P)
    k = tl.arange(0, BLOCK_K)
    squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for start in range(0, channels, BLOCK_C):
        c = start + tl.arange(0, BLOCK_C)
        value = load_tile(x, x_stride, p, c, (p < pixels)[:, None] & (c < channels)[None, :])
        squares += value * value
    mask = (p < pixels)[:, None] & (k < codes)[None, :]
    distance = tl.sum(squares, 1)[:, None] + (load_vector(code_norms, k, codes, 0.0) - 2 * load_tile(distances, codes, p, k, mask))
    store_tile(distances, codes, p, k, mask, distance)
    logits = tl.where((k < codes)[None, :], distance * load_vector(scale, k, codes, 0.0), -float("inf"))
    weight = tl.exp(logits - tl.max(logits, 1)[:, None])
    store_tile(weights, codes, p, k, mask, weight / tl.sum(weight, 1)[:, None])


@triton.jit(do_not_specialize=["pixels", "area"])
def backward_kernel(x, x_stride, offsets, scale, distances, weights, terms, mixed, grad_x, area, pixels, channels, codes,
                    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr):
    # dA = x·G − D·G,  dL = A ⊙ (dA − Σ A·dA),  dδ = dL ⊙ s,  ds = Σ dL ⊙ δ.
    p = block_range(0, BLOCK_P)
    k = tl.arange(0, BLOCK_K)
    mask = (p < pixels)[:, None] & (k < codes)[None, :]
    weight = load_tile(weights, codes, p, k, mask)
    of_weight = load_tile(terms, codes, p, k, mask) - load_tile(offsets, codes, p // area, k, mask)
    of_logit = weight * (of_weight - tl.sum(weight * of_weight, 1)[:, None])
    of_distance = of_logit * load_vector(scale, k, codes, 0.0)
    store_tile(terms, codes, p, k, mask, of_logit * load_tile(distances, codes, p, k, mask))
    store_tile(mixed, 2 * codes, p, k, mask, weight)
    store_tile(mixed + codes, 2 * codes, p, k, mask, of_distance)
    gain = 2 * tl.sum(of_distance, 1)[:, None]
    for start in range(0, channels, BLOCK_C):
        c = start + tl.arange(0, BLOCK_C)
        inside = (p < pixels)[:, None] & (c < channels)[None, :]
        store_tile(grad_x, channels, p, c, inside, gain * load_tile(x, x_stride, p, c, inside))
# fmt: on


def refusal(x: Tensor, codes: int) -> str | None:
    return f"over {MAX_CODES} codewords" if codes > MAX_CODES else None


def _run(kernel: triton.JITFunction, x: Tensor, codes: int, *arguments: Tensor | int) -> None:
    pixels = x.numel() // x.shape[1]
    width = power_of_two(codes)
    rows = 1024 // max(width, BLOCK_C)
    sizes = pixels, x.shape[1], codes, rows, BLOCK_C, width
    launch(kernel, (ceil_div(pixels, rows),), x, *map_args(x), *arguments, *sizes)


def assign(x: Tensor, code_norms: Tensor, scale: Tensor, distances: Tensor) -> Tensor:
    weights = torch.empty_like(distances)
    _run(assign_kernel, x, len(scale), code_norms, scale, distances, weights)
    return weights


def backward(
    x: Tensor,
    offsets: Tensor,
    scale: Tensor,
    distances: Tensor,
    weights: Tensor,
    terms: Tensor,
    grad_x: Tensor,
) -> Tensor:
    batch, area, codes = weights.shape
    mixed = weights.new_empty((batch, area, 2 * codes))
    _run(backward_kernel, x, codes, offsets, scale, distances, weights, terms, mixed, grad_x, area)
    return mixed
