# mypy: disable-error-code="no-untyped-def"
from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from agrikern.runtime.maps import MapSpec
from agrikern.runtime.triton_launch import BoundKernel, ceil_div

BLOCK = 512


# fmt: off
@triton.jit
def decode_level(block, x, x_stride, anchors, stride, logits, rows, area, width, image_stride,
                 ANCHORS: tl.constexpr, FIELDS: tl.constexpr, BLOCK: tl.constexpr):
    # Programs run over the outputs, which are contiguous however odd FIELDS is. A plane is one
    # anchor of one image.
    size = area * FIELDS
    blocks = tl.cdiv(size, BLOCK)
    plane = (block // blocks).to(tl.int64)
    image = plane // ANCHORS
    anchor = plane % ANCHORS
    i = block % blocks * BLOCK + tl.arange(0, BLOCK)
    cell = i // FIELDS
    field = i % FIELDS
    mask = i < size
    z = tl.load(x + (image * area + cell) * x_stride + anchor * FIELDS + field, mask, other=0.0)
    tl.store(logits + plane * size + i, z, mask)

    t = tl.sigmoid(z.to(tl.float32))
    corner = tl.where(field == 0, cell % width, cell // width) - 0.5
    xy = (2 * t + corner) * tl.load(stride).to(tl.float32)
    extent = tl.where(field == 2, tl.load(anchors + 2 * anchor), tl.load(anchors + 2 * anchor + 1))
    value = tl.where(field < 2, xy, tl.where(field < 4, 4 * t * t * extent.to(tl.float32), t))
    tl.store(rows + image * image_stride + anchor * size + i, value.to(rows.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["batch", "image_stride"],
            do_not_specialize_on_alignment=["anchors", "strides"])
def decode_kernel(maps, anchors, strides, logits, rows, map_strides, odd_areas, odd_widths,
                  batch, image_stride,
                  ANCHORS: tl.constexpr, FIELDS: tl.constexpr, BLOCK: tl.constexpr):
    # Each level has a run of programs.
    block = tl.program_id(0)
    for level in tl.static_range(len(maps)):
        area = odd_areas[level] // 2
        count = batch * ANCHORS * tl.cdiv(area * FIELDS, BLOCK)
        if (block >= 0) & (block < count):
            decode_level(block, maps[level], map_strides[level], anchors + 2 * ANCHORS * level,
                         strides + level, logits[level], rows, area, odd_widths[level] // 2,
                         image_stride, ANCHORS, FIELDS, BLOCK)
        block -= count
        rows += area.to(tl.int64) * ANCHORS * FIELDS
# fmt: on


def _odd(sizes: Sequence[int]) -> tuple[int, ...]:
    """Triton compiles anew for each member of a tuple that is 1 or a multiple of 16."""
    return tuple(2 * size + 1 for size in sizes)


def bind_forward(maps: Sequence[MapSpec], anchor_count: int) -> Callable[..., None]:
    batch, channels, _, _ = maps[0].shape
    fields = channels // anchor_count
    areas = [x.shape[2] * x.shape[3] for x in maps]
    decode = BoundKernel(
        decode_kernel,
        (batch * anchor_count * sum(ceil_div(area * fields, BLOCK) for area in areas),),
        maps[0].device,
        map_strides=tuple(x.stride for x in maps),
        odd_areas=_odd(areas),
        odd_widths=_odd([x.shape[3] for x in maps]),
        batch=batch,
        image_stride=sum(areas) * channels,
        ANCHORS=anchor_count,
        FIELDS=fields,
        BLOCK=BLOCK,
    )

    def forward(
        maps: Sequence[Tensor],
        anchors: Tensor,
        strides: Tensor,
        logits: Sequence[Tensor],
        rows: Tensor,
    ) -> None:
        decode(tuple(maps), anchors.contiguous(), strides.contiguous(), tuple(logits), rows)

    return forward
