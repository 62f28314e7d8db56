from collections.abc import Sequence

from torch import Tensor

from agrikern.ops.norm import Epilogue
from agrikern.ops.norm_act.cpu import EpilogueArgs
from agrikern.runtime import native
from agrikern.runtime.maps import new_map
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


def bind(x: Tensor, weight: Tensor, epilogue: Epilogue, residual: Tensor | None) -> native.Bound:
    """Ghost's (x ‖ stencil of x) + residual."""
    (batch, channels, *size), half = x.shape, x.shape[1] * x.element_size()
    taps, args, layout = (
        native.floats(weight),
        EpilogueArgs(epilogue, channels),
        view(x, x.dtype)[1:],
    )
    added_stride = view(residual, x.dtype)[-1]

    def halves(whole_map: Tensor | None, stride: int) -> list[tuple[int, ...]]:
        if whole_map is None:
            return [native.NO_MAP] * 2
        return [(whole_map.data_ptr() + offset, *layout[:-1], stride) for offset in (0, half)]

    def run(maps: Sequence[Tensor], residual: Tensor | None) -> Tensor:
        out = new_map(maps[0], (batch, 2 * channels, *size))
        (copy, y), (copy_residual, rest) = halves(out, 2 * channels), halves(residual, added_stride)
        inputs = (
            (maps[0].data_ptr(), *layout),
            (taps.data_ptr(), taps.shape[2], 1),
            False,
            args.fields,
        )
        native.call("depthwise_forward", *inputs, rest, y, copy_residual, copy)
        return out

    return run
