from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.maps import new_map
from agrikern.runtime.native import view


def forward(x: Tensor, radii: list[int], cascade: bool) -> Tensor:
    batch, channels, height, width = x.shape
    out = new_map(x, (batch, len(radii) * channels, height, width))
    native.call("pyramid_pool_forward", view(x, x.dtype), radii, cascade, view(out, x.dtype))
    return out


def backward(
    grad: Tensor, x: Tensor, out: Tensor | None, radii: list[int], cascade: bool
) -> Tensor:
    grad_x = new_map(x)
    maps = [view(tensor, x.dtype) for tensor in (grad, x, out)]
    native.call("pyramid_pool_backward", *maps, radii, cascade, view(grad_x, x.dtype))
    return grad_x
