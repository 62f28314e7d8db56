from torch import Tensor

from agrikern.ops.norm_act.cpu import bind_backward, bind_forward, bind_statistics
from agrikern.runtime import native
from agrikern.runtime.maps import new_nchw
from agrikern.runtime.native import dense_floats, nchw

__all__ = ["bind_backward", "bind_forward", "bind_statistics", "forward_nchw"]


def forward_nchw(x: Tensor, table: Tensor) -> Tensor:
    gate = native.floats(table)
    out = new_nchw(x)
    native.call("nam_forward_nchw", nchw(x, x.dtype), dense_floats(gate), nchw(out, x.dtype))
    return out
