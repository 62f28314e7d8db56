from collections.abc import Sequence

import torch
from torch import Tensor

from agrikern.ops.conv.arguments import Filter, Geometry, Source, output_shape
from agrikern.ops.conv.gradients import pytorch_gradients
from agrikern.ops.norm import Epilogue
from agrikern.ops.norm_act.cpu import EpilogueArgs
from agrikern.runtime import native
from agrikern.runtime.maps import new_map
from agrikern.runtime.native import dense, view

DIRECT, WINOGRAD, TRANSPOSED_WINOGRAD = range(3)  # Algorithm, in kernels.h
NO_EPILOGUE = EpilogueArgs(Epilogue(), 0).fields


def refusal(
    x: Tensor, sources: Sequence[Source], filter_: Filter, geometry: Geometry
) -> str | None:
    if x.dtype is not torch.float32:
        return f"oneDNN runs {x.dtype} convs"
    if geometry.groups > 1:
        return "oneDNN runs grouped convs"
    return "empty source" if any(not source.tensor.numel() for source in sources) else None


def _filter(weight: Tensor, flipped: bool = False) -> tuple[int, ...]:
    """The Filter of kernels.h."""
    return (native.address(weight), *weight.shape, *weight.stride(), flipped)


def pack(weight: Tensor) -> Filter:
    packed = weight.new_empty(native.library().packed_size(_filter(weight)))
    native.call("pack_filter", _filter(weight), native.address(packed))
    return Filter(weight, packed, native.level())


def prefers_winograd(weight: Tensor, geometry: Geometry, shape: Sequence[int]) -> bool:
    """Compares multiplies, counting each transform as so many channels more."""
    out_channels, in_channels, *kernel = weight.shape
    points = {(1, 1): 36, (2, 2): 81}.get(geometry.stride)
    if kernel != [3, 3] or points is None:
        return False
    batch, _, height, width = shape
    tiles = batch
    for size, dilation in zip((height, width), geometry.dilation, strict=True):
        tiles *= size // (4 * dilation) * dilation + min(size % (4 * dilation), dilation)
    # A transform works on whole vectors, however few the channels.
    per_point = in_channels * out_channels + 10 * (max(in_channels, 16) + max(out_channels, 16))
    winograd = points * tiles * per_point + 200 * in_channels * out_channels
    return winograd < 9 * batch * height * width * in_channels * out_channels


def bind(
    sources: Sequence[Source],
    filter_: Filter,
    geometry: Geometry,
    epilogue: Epilogue,
    residual: Tensor | None,
    gains: Tensor | None = None,
) -> native.Bound:
    """`gains` has one value per output pixel, which scales it before the residual is added."""
    weight, packed, level, _ = filter_
    shape, fields = output_shape(sources, weight, geometry), _filter(weight)
    args = EpilogueArgs(epilogue, shape[1], dense(gains, shape[0] * shape[2] * shape[3]))
    panels = 0
    if packed is not None and level == native.level():
        panels = dense(packed, native.library().packed_size(fields))
    options = (
        fields,
        panels,
        geometry[:3],
        WINOGRAD if prefers_winograd(weight, geometry, shape) else DIRECT,
    )
    layouts = [(view(source.tensor)[1:], source.upsample) for source in sources]
    residual_layout = view(residual)[1:]

    def run(maps: Sequence[Tensor], residual: Tensor | None) -> Tensor:
        out = new_map(filter_.weight, shape)
        inputs = [((x.data_ptr(), *rest), up) for x, (rest, up) in zip(maps, layouts, strict=True)]
        added = (0 if residual is None else residual.data_ptr(), *residual_layout)
        native.call(
            "conv_forward",
            inputs,
            *options,
            args.fields,
            added,
            (out.data_ptr(), 0, *shape, shape[1]),
        )
        return out

    return run


def forward(
    sources: Sequence[Source],
    filter_: Filter,
    geometry: Geometry,
    epilogue: Epilogue,
    residual: Tensor | None,
    gains: Tensor | None = None,
) -> Tensor:
    return bind(sources, filter_, geometry, epilogue, residual, gains)(
        [s.tensor for s in sources], residual
    )


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, of_x: bool, of_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    winograd = prefers_winograd(weight, geometry, grad.shape)
    grad_x = _input_gradient(grad, x, weight, geometry, winograd) if of_x else None
    if of_x and grad_x is None:
        grad_x, _ = pytorch_gradients(grad, x, weight, geometry, True, False)
    if not of_weight:
        return grad_x, None
    grad_weight = weight.new_empty(weight.shape) if winograd else new_map(weight)
    inputs = view(grad), view(x), geometry[:3], weight.shape[2:], winograd
    native.call("conv_weight_gradient", *inputs, native.address(grad_weight))
    return grad_x, grad_weight


def _input_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, winograd: bool
) -> Tensor | None:
    """A conv of the output's gradient with the filter turned about, where a kernel covers it."""
    turned = weight.transpose(0, 1)
    (pad_y, pad_x), (step_y, step_x) = geometry.padding, geometry.dilation
    padding = step_y * (weight.shape[2] - 1) - pad_y, step_x * (weight.shape[3] - 1) - pad_x
    full = geometry._replace(padding=padding)
    if geometry.stride == (1, 1) and min(padding) >= 0:
        algorithm = WINOGRAD if prefers_winograd(turned, full, x.shape) else DIRECT
    elif (
        winograd and geometry.stride == (2, 2) and padding == geometry.dilation in ((1, 1), (3, 3))
    ):
        algorithm = TRANSPOSED_WINOGRAD
    else:
        return None
    out = new_map(x)
    inputs = [(view(grad), False)], _filter(turned, flipped=True), 0, full[:3], algorithm
    native.call("conv_forward", *inputs, NO_EPILOGUE, native.NO_MAP, view(out))
    return out
