# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.triton_common import map_args
from agrikern.runtime.triton_launch import ceil_div, launch

BLOCK = 512


# fmt: off
@triton.jit(do_not_specialize=["size", "area", "width", "image_stride"],
            do_not_specialize_on_alignment=["anchors", "stride", "rows"])
def decode_kernel(x, x_stride, anchors, stride, logits, rows, size, area, width, image_stride,
                  ANCHORS: tl.constexpr, FIELDS: tl.constexpr, BLOCK: tl.constexpr):
    # Programs run over the outputs, which are contiguous however odd FIELDS is. A plane is one
    # anchor of one image, and has `size` = area · FIELDS elements.
    blocks = tl.cdiv(size, BLOCK)
    plane = (tl.program_id(0) // blocks).to(tl.int64)
    image, anchor = plane // ANCHORS, plane % ANCHORS
    i = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    cell, field, mask = i // FIELDS, i % FIELDS, i < size
    z = tl.load(x + (image * area + cell) * x_stride + anchor * FIELDS + field, mask, other=0.0)
    tl.store(logits + plane * size + i, z, mask)

    t = tl.sigmoid(z.to(tl.float32))
    corner = tl.where(field == 0, cell % width, cell // width) - 0.5
    xy = (2 * t + corner) * tl.load(stride).to(tl.float32)
    extent = tl.where(field == 2, tl.load(anchors + 2 * anchor), tl.load(anchors + 2 * anchor + 1))
    value = tl.where(field < 2, xy, tl.where(field < 4, 4 * t * t * extent.to(tl.float32), t))
    tl.store(rows + image * image_stride + anchor * size + i, value.to(rows.dtype.element_ty), mask)
# fmt: on


def forward(x: Tensor, anchors: Tensor, stride: Tensor, logits: Tensor, rows: Tensor) -> None:
    batch, count, height, width, fields = logits.shape
    size = height * width * fields
    tensors = *map_args(x), anchors, stride, logits, rows
    sizes = size, height * width, width, rows.stride(0), count, fields, BLOCK
    launch(decode_kernel, (batch * count * ceil_div(size, BLOCK),), x, *tensors, *sizes)
