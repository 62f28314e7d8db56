from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.native import view


def forward(x: Tensor, out: Tensor) -> None:
    native.call("max_pool_forward", view(x, x.dtype), view(out, x.dtype))


def backward(grad: Tensor, x: Tensor, grad_x: Tensor) -> None:
    native.call("max_pool_backward", *(view(tensor, x.dtype) for tensor in (grad, x, grad_x)))
