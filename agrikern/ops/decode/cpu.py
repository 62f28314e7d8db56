from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.native import dense, view


def forward(x: Tensor, anchors: Tensor, stride: Tensor, logits: Tensor, rows: Tensor) -> None:
    """One level. `rows` is its part of the [B, rows, F] result."""
    anchors, count, dtype = native.floats(anchors), len(anchors), x.dtype
    inputs = view(x, dtype), dense(anchors, 2 * count), count, float(stride.tolist())
    outputs = dense(logits, x.numel(), dtype), native.address(rows, dtype)
    native.call("decode_level", *inputs, *outputs, rows.stride(0) // rows.stride(1))
