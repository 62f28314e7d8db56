from torch import Tensor

from agrikern.ops.norm import Epilogue
from agrikern.ops.norm_act.cpu import EpilogueArgs
from agrikern.runtime import native
from agrikern.runtime.native import view, whole


def forward(
    x: Tensor,
    weight: Tensor,
    stride: int,
    epilogue: Epilogue,
    residual: Tensor | None,
    out: Tensor,
    copy_residual: Tensor | None = None,
    copy: Tensor | None = None,
    transposed: bool = False,
) -> None:
    taps, args = native.floats(weight), EpilogueArgs(epilogue, x.shape[1])
    inputs = view(x, x.dtype), (whole(taps), taps.shape[2], stride), transposed, args.fields
    maps = [view(tensor, x.dtype) for tensor in (residual, out, copy_residual, copy)]
    native.call("depthwise_forward", *inputs, *maps)


def input_gradient(
    grad: Tensor, weight: Tensor, stride: int, direct: Tensor | None, out: Tensor
) -> Tensor:
    """`direct` is the gradient that reaches the input without the conv."""
    forward(grad, weight, stride, Epilogue(), direct, out, transposed=True)
    return out


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    out = native.new_floats(*weight.shape)
    maps = view(grad, x.dtype), view(x, x.dtype)
    native.call("depthwise_weight_gradient", *maps, (0, weight.shape[2], stride), whole(out))
    return out
