import torch
from torch import Tensor

from agrikern.ops.norm import Epilogue
from agrikern.ops.norm_act.cpu import EpilogueArgs
from agrikern.runtime import native
from agrikern.runtime.maps import new_map
from agrikern.runtime.native import dense_floats, fresh_view, view


def _halves(wide: tuple[int, ...], x: Tensor) -> tuple[tuple[int, ...], ...]:
    """Of the Map of a map with twice the channels of x."""
    address, dtype, batch, channels, *rest = wide
    half = (dtype, batch, channels // 2, *rest)
    return (address, *half), (address and address + channels // 2 * x.element_size(), *half)


def forward(
    x: Tensor,
    weight: Tensor,
    stride: int,
    epilogue: Epilogue,
    residual: Tensor | None,
    out: Tensor,
    concat_with_input: bool = False,
    transposed: bool = False,
) -> None:
    """With `concat_with_input`, `out` takes (x ‖ the result) + residual."""
    dtype = x.dtype
    taps = native.floats(weight)
    stencil = taps.data_ptr(), taps.shape[2], stride
    args = EpilogueArgs(epilogue)
    written: tuple[int, ...] = fresh_view(out)
    added: tuple[int, ...] = native.NO_MAP if residual is None else view(residual, dtype)
    copy: tuple[int, ...] = native.NO_MAP
    added_to_copy: tuple[int, ...] = native.NO_MAP
    if concat_with_input:
        copy, written = _halves(written, x)
        if residual is not None:
            added_to_copy, added = _halves(added, x)
    inputs = view(x, dtype), stencil, transposed, args.fields
    native.call("depthwise_forward", *inputs, added, written, added_to_copy, copy)


def input_gradient(
    grad: Tensor, weight: Tensor, stride: int, direct: Tensor | None, out: Tensor
) -> Tensor:
    """`direct` is the gradient that reaches the input without the conv."""
    forward(grad, weight, stride, Epilogue(), direct, out, transposed=True)
    return out


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    out = native.new_floats(*weight.shape)
    maps = view(grad, x.dtype), view(x, x.dtype)
    native.call("depthwise_weight_gradient", *maps, (0, weight.shape[2], stride), dense_floats(out))
    return out


def gated_gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor,
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """Of x, the weight, the bias and the gate, where `needs` asks for them."""
    needs_grad_x, needs_grad_weight, needs_grad_bias, needs_grad_gate = needs
    grad_z = torch.mul(grad, gate, out=new_map(x))
    grad_gate = None
    if needs_grad_gate:
        grad_gate = new_map(x)
        forward(x, weight, 1, Epilogue(bias=bias, multiplies=True), grad, grad_gate)
    return (
        input_gradient(grad_z, weight, 1, None, new_map(x)) if needs_grad_x else None,
        weight_gradient(grad_z, x, weight, 1) if needs_grad_weight else None,
        grad_z.sum((0, 2, 3), dtype=torch.float32) if needs_grad_bias else None,
        grad_gate,
    )
