# mypy: disable-error-code="no-untyped-def"
"""A thread takes one box. Tensors are [box, axis]; `of_…` is the loss's derivative in a quantity."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.box_loss import reference
from agrikern.ops.triton_common import block_range
from agrikern.runtime.triton_launch import ceil_div, launch

BLOCK = 128
EPS = tl.constexpr(reference.EPS)
CIOU = tl.constexpr(reference.KINDS.index("ciou"))


# fmt: off
@triton.jit
def leads(a, b):
    """∂max(a, b) / ∂a. A tie is shared, as in torch.maximum."""
    return tl.where(a > b, 1.0, tl.where(a == b, 0.5, 0.0))


@triton.jit
def across(pair):
    """The other axis's value."""
    x, y = tl.split(pair)
    return tl.join(y, x)


@triton.jit
def atan(x):
    """The fit of csrc/cpu/maths.h: Triton's interpreter has no libdevice."""
    size = tl.abs(x)
    t = tl.where(size > 1, 1 / tl.maximum(size, 1.0), size)
    s = t * t
    tail = 0.106788045 + s * (-0.0757871949 + s * (0.0435167322 + s * (-0.0165510791 + s * 0.00296551599)))
    near = t * (1 + s * (-0.33333172 + s * (0.199942006 + s * (-0.142144128 + s * tail))))
    return tl.where(x < 0, -1.0, 1.0) * tl.where(size > 1, 1.57079633 - near, near)


@triton.jit
def ciou_term(size, other, hull, offset, iou):
    rate = 1 / (hull * hull + across(hull * hull) + EPS)
    distance = (offset * offset + across(offset * offset)) * rate
    width, height = tl.split(size)
    other_width, other_height = tl.split(other)
    height += EPS
    turn = (atan(other_width / (other_height + EPS)) - atan(width / height))[:, None]
    v = 0.405284735 * turn * turn  # 4 / π²
    alpha = v / (1 - iou + v + EPS)
    of_size = 2 * 0.405284735 * alpha * turn * tl.join(-height, width) / (width * width + height * height)[:, None]
    return distance + alpha * v, of_size, -2 * hull * distance * rate, 2 * offset * rate


@triton.jit
def siou_term(size, other, hull, offset):
    rate = 1 / (offset * offset + across(offset * offset) + EPS)
    angle = 2 * tl.abs(offset * across(offset)) * rate
    r = offset / (hull + EPS)
    far = tl.exp((angle - 2) * r * r)
    of_r = far * (2 - angle) * r / (hull + EPS)
    of_angle = -0.5 * (far * r * r + across(far * r * r))
    of_offset = of_r + of_angle * 2 * rate * ((2 * leads(offset, 0.0) - 1) * tl.abs(across(offset)) - angle * offset)

    per_size = 1 / (tl.maximum(size, other) + EPS)
    omega = tl.abs(size - other) * per_size
    shape = 1 - tl.exp(-omega)
    of_size = 2 * shape * shape * shape * (1 - shape) * per_size * ((2 - omega) * leads(size, other) - 1)
    half = 0.5 * (1 - far + shape * shape * shape * shape)
    return half + across(half), of_size, -of_r * r, of_offset


@triton.jit(do_not_specialize=["count"])
def box_loss_kernel(boxes, targets, losses, slopes, count, KIND: tl.constexpr, BLOCK: tl.constexpr):
    box = block_range(0, BLOCK)
    at = 4 * box[:, None] + tl.arange(0, 2)[None, :]
    mask = (box < count)[:, None]
    low = tl.load(boxes + at, mask, other=0.0)
    high = tl.load(boxes + at + 2, mask, other=1.0)
    other_low = tl.load(targets + at, mask, other=0.0)
    other_high = tl.load(targets + at + 2, mask, other=1.0)
    size = high - low
    other = other_high - other_low
    overlap = tl.minimum(high, other_high) - tl.maximum(low, other_low)
    hull = tl.maximum(high, other_high) - tl.minimum(low, other_low)
    offset = ((other_low - low) + (other_high - high)) * 0.5
    meets = overlap >= 0
    overlap = tl.maximum(overlap, 0.0)

    shared = overlap * across(overlap)
    rate = 1 / (size * across(size) + other * across(other) - shared + EPS)
    iou = shared * rate
    if KIND == CIOU:
        term, of_size, of_hull, of_offset = ciou_term(size, other, hull, offset, iou)
    else:
        term, of_size, of_hull, of_offset = siou_term(size, other, hull, offset)
    of_size += iou * rate * across(size)
    of_overlap = tl.where(meets, -(1 + iou) * rate * across(overlap), 0.0)

    loss, _ = tl.split(1 - iou + term)
    tl.store(losses + box, loss, box < count)
    inner = leads(low, other_low)
    tl.store(slopes + at, -(of_size + inner * of_overlap + (1 - inner) * of_hull) - 0.5 * of_offset, mask)
    inner = leads(other_high, high)
    tl.store(slopes + at + 2, of_size + inner * of_overlap + (1 - inner) * of_hull - 0.5 * of_offset, mask)
# fmt: on


def forward(boxes: Tensor, targets: Tensor, kind: int) -> tuple[Tensor, Tensor]:
    count = len(boxes)
    losses = boxes.new_empty(count)
    slopes = torch.empty_like(boxes)
    grid = (ceil_div(count, BLOCK),)
    launch(box_loss_kernel, grid, boxes, boxes, targets, losses, slopes, count, kind, BLOCK)
    return losses, slopes
