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


def refusal(x: Tensor, sources: Sequence[Source], weight: Tensor, geometry: Geometry) -> str | None:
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
    if kernel != [3, 3] or geometry.dilation != (1, 1) or points is None:
        return False
    batch, _, height, width = shape
    tiles = batch * -(-height // 4) * -(-width // 4)
    # A transform works on whole vectors, however few the channels.
    per_point = in_channels * out_channels + 10 * (max(in_channels, 16) + max(out_channels, 16))
    winograd = points * tiles * per_point + 200 * in_channels * out_channels
    return winograd < 9 * batch * height * width * in_channels * out_channels


def forward(
    sources: Sequence[Source],
    filter_: Filter,
    geometry: Geometry,
    epilogue: Epilogue,
    residual: Tensor | None,
    flipped: bool = False,
) -> Tensor:
    weight, packed, level = filter_
    shape = output_shape(sources, weight, geometry)
    out, args, fields = (
        new_map(weight, shape),
        EpilogueArgs(epilogue, shape[1]),
        _filter(weight, flipped),
    )
    panels = 0
    if packed is not None and level == native.level():
        panels = dense(packed, native.library().packed_size(fields))
    inputs = [(view(x), upsample) for x, upsample in sources], fields, panels, geometry[:3]
    winograd = prefers_winograd(weight, geometry, shape)
    native.call("conv_forward", *inputs, winograd, args.fields, view(residual), view(out))
    return out


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, of_x: bool, of_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    # At stride 1 the input's gradient is a conv of the output's, with the filter turned about.
    (pad_y, pad_x), (step_y, step_x) = geometry.padding, geometry.dilation
    padding = step_y * (weight.shape[2] - 1) - pad_y, step_x * (weight.shape[3] - 1) - pad_x
    own = of_x and geometry.stride == (1, 1) and min(padding) >= 0
    grad_x, grad_weight = pytorch_gradients(grad, x, weight, geometry, of_x and not own, of_weight)
    if own:
        turned, full = Filter(weight.transpose(0, 1)), geometry._replace(padding=padding)
        grad_x = forward([Source(grad)], turned, full, Epilogue(), None, flipped=True)
    return grad_x, grad_weight
