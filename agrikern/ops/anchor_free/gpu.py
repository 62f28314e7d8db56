# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.anchor_free.arguments import Decoding, Level
from agrikern.ops.triton_common import map_args
from agrikern.runtime.triton_launch import ceil_div, launch

CELLS = 64  # a program writes 128 bytes or more of each plane
CHANNELS = 16


# fmt: off
@triton.jit
def _to_planes(x, x_stride, planes, pixel, cells, channel, mask):
    """Copies a [channels, cells] tile of a map to its planes, and gives it in fp32."""
    z = tl.load(x + pixel[None, :] * x_stride + channel[:, None], mask, other=0.0)
    tl.store(planes + channel[:, None] * cells, z, mask)
    return z.to(tl.float32)


@triton.jit
def _distance(x, x_stride, planes, bins, pixel, cells, inside, SIDE: tl.constexpr,
              BINS: tl.constexpr, BIN_BLOCK: tl.constexpr):
    i = tl.arange(0, BIN_BLOCK)
    is_bin = (i < BINS)[:, None]
    z = _to_planes(x, x_stride, planes, pixel, cells, SIDE * BINS + i, is_bin & inside[None, :])
    if bins is not None:  # Σ softmax(z) · bins
        z = tl.where(is_bin, z, -float("inf"))
        weight = tl.exp(z - tl.max(z, 0)[None, :])
        z = weight * tl.load(bins + i[:, None], is_bin, other=0.0).to(tl.float32)
        z = z / tl.sum(weight, 0)[None, :]
    return tl.sum(z, 0)


@triton.jit(do_not_specialize=["area", "width", "cells"],
            do_not_specialize_on_alignment=["bins", "stride", "box_logits", "class_logits",
                                            "extra_logits", "decoded"])
def anchor_free_kernel(boxes, box_stride, classes, class_stride, extras, extra_stride, bins, stride,
                       box_logits, class_logits, extra_logits, decoded, area, width, cells, gain,
                       offset, BINS: tl.constexpr, BIN_BLOCK: tl.constexpr, CLASSES: tl.constexpr,
                       EXTRAS: tl.constexpr, KEYPOINT_FIELDS: tl.constexpr, CORNERS: tl.constexpr,
                       ROTATED: tl.constexpr, CELLS: tl.constexpr, CHANNELS: tl.constexpr):
    blocks = tl.cdiv(area, CELLS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    cell = tl.program_id(0) % blocks * CELLS + tl.arange(0, CELLS)
    inside = cell < area
    pixel = image * area + cell
    cells = cells.to(tl.int64)
    column = (cell % width).to(tl.float32)
    row = (cell // width).to(tl.float32)
    scale = tl.load(stride).to(tl.float32)
    dtype = decoded.dtype.element_ty
    out = decoded + image * (4 + CLASSES + EXTRAS) * cells + cell

    planes = box_logits + image * 4 * BINS * cells + cell[None, :]
    left = _distance(boxes, box_stride, planes, bins, pixel, cells, inside, 0, BINS, BIN_BLOCK)
    top = _distance(boxes, box_stride, planes, bins, pixel, cells, inside, 1, BINS, BIN_BLOCK)
    right = _distance(boxes, box_stride, planes, bins, pixel, cells, inside, 2, BINS, BIN_BLOCK)
    bottom = _distance(boxes, box_stride, planes, bins, pixel, cells, inside, 3, BINS, BIN_BLOCK)
    if CORNERS:
        dx = -left
        dy = -top
        third = column + 0.5 + right
        fourth = row + 0.5 + bottom
    else:
        dx = (right - left) / 2
        dy = (bottom - top) / 2
        third = left + right
        fourth = top + bottom
    if ROTATED:
        angle = tl.load(extras + pixel * extra_stride, inside, other=0.0).to(tl.float32)
        cos = tl.cos(angle)
        sin = tl.sin(angle)
        dx, dy = dx * cos - dy * sin, dx * sin + dy * cos
    tl.store(out, ((column + 0.5 + dx) * scale).to(dtype), inside)
    tl.store(out + cells, ((row + 0.5 + dy) * scale).to(dtype), inside)
    tl.store(out + 2 * cells, (third * scale).to(dtype), inside)
    tl.store(out + 3 * cells, (fourth * scale).to(dtype), inside)

    planes = class_logits + image * CLASSES * cells + cell[None, :]
    for first in range(0, CLASSES, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)
        mask = (channel < CLASSES)[:, None] & inside[None, :]
        z = _to_planes(classes, class_stride, planes, pixel, cells, channel, mask)
        tl.store(out[None, :] + (4 + channel[:, None]) * cells, tl.sigmoid(z).to(dtype), mask)

    if EXTRAS > 0:
        planes = extra_logits + image * EXTRAS * cells + cell[None, :]
        for first in range(0, EXTRAS, CHANNELS):
            channel = first + tl.arange(0, CHANNELS)
            mask = (channel < EXTRAS)[:, None] & inside[None, :]
            z = _to_planes(extras, extra_stride, planes, pixel, cells, channel, mask)
            if KEYPOINT_FIELDS > 0:
                field = (channel % KEYPOINT_FIELDS)[:, None]
                origin = tl.where(field == 0, column[None, :], row[None, :]) + offset
                z = tl.where(field == 2, tl.sigmoid(z), (gain * z + origin) * scale)
            tl.store(out[None, :] + (4 + CLASSES + channel[:, None]) * cells, z.to(dtype), mask)
# fmt: on


def forward(maps: Level, how: Decoding, logits: Level, decoded: Tensor) -> None:
    batch, sides, height, width = maps.boxes.shape
    area = height * width
    launch(
        anchor_free_kernel,
        (batch * ceil_div(area, CELLS),),
        decoded,
        *(argument for x in maps for argument in map_args(x)),
        how.bins,
        how.stride,
        *logits,
        decoded,
        area,
        width,
        decoded.stride(1),
        float(how.keypoints.gain),
        float(how.keypoints.offset),
        sides // 4,
        triton.next_power_of_2(sides // 4),
        maps.classes.shape[1],
        0 if maps.extras is None else maps.extras.shape[1],
        how.keypoints.fields,
        how.form == "corners",
        how.form == "rotated",
        CELLS,
        CHANNELS,
    )
