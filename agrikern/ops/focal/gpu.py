# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.focal.reference import Focus
from agrikern.ops.triton_common import block_range
from agrikern.runtime.triton_launch import ceil_div, launch

BLOCK = 512


# fmt: off
@triton.jit
def log1p(x):
    """2·atanh(x / (2 + x)), for x in [0, 1]. log(1 + x) would lose a small x."""
    s = x / (2 + x)
    u = s * s
    return 2 * s * (1 + u * (1 / 3 + u * (1 / 5 + u * (1 / 7 + u * (1 / 9 + u * (1 / 11 + u / 13))))))


@triton.jit(do_not_specialize=["count"])
def focal_kernel(logits, targets, losses, slopes, count, gamma, positive, negative, pos_weight,
                 FOCAL: tl.constexpr, BLOCK: tl.constexpr):
    i = block_range(0, BLOCK)
    z = tl.load(logits + i, i < count, other=0.0)
    t = tl.load(targets + i, i < count, other=0.0)
    # p = σ(z) and q = 1 − p, neither of them by a subtraction.
    e = tl.exp(-tl.abs(z))
    p = tl.where(z > 0, 1.0, e) / (1 + e)
    q = tl.where(z > 0, e, 1.0) / (1 + e)
    yes = t * pos_weight
    no = 1 - t
    loss = yes * (log1p(e) - tl.where(z > 0, 0.0, z)) + no * (log1p(e) + tl.where(z > 0, z, 0.0))
    slope = no * p - yes * q
    if FOCAL:
        miss = tl.maximum(t * q + no * p, 1.17549435e-38)
        factor = tl.exp2(gamma * tl.log2(miss))
        slope = factor * (slope + loss * gamma * ((no - t) * p * q / miss))
        loss *= factor
    balance = t * positive + no * negative
    tl.store(losses + i, loss * balance, i < count)
    tl.store(slopes + i, slope * balance, i < count)
# fmt: on


def forward(logits: Tensor, targets: Tensor, focus: Focus) -> tuple[Tensor, Tensor]:
    count = len(logits)
    outputs = (torch.empty_like(logits), torch.empty_like(logits))
    arguments = logits, targets, *outputs, count, *focus, focus.gamma != 0, BLOCK
    launch(focal_kernel, (ceil_div(count, BLOCK),), logits, *arguments)
    return outputs
