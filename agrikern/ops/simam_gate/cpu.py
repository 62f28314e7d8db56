from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.maps import new_nchw
from agrikern.runtime.native import dense_floats, nchw, view


def forward(x: Tensor, regularizer: float, statistics: Tensor, out: Tensor) -> None:
    """`statistics` takes [B, 2, C]: each plane's mean, and its variance plus λ."""
    native.call(
        "simam_forward", view(x, x.dtype), regularizer, dense_floats(statistics), view(out, x.dtype)
    )


def forward_nchw(x: Tensor, regularizer: float) -> Tensor:
    out = new_nchw(x)
    native.call("simam_forward_nchw", nchw(x, x.dtype), regularizer, nchw(out, x.dtype))
    return out


def backward(grad: Tensor, x: Tensor, statistics: Tensor, grad_x: Tensor) -> None:
    maps = view(grad, x.dtype), view(x, x.dtype)
    native.call("simam_backward", *maps, dense_floats(statistics), view(grad_x, x.dtype))
