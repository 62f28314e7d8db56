import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.conv import pytorch
from agrikern.ops.conv.arguments import Filter, Geometry, Source
from agrikern.ops.layout import channels_last
from agrikern.ops.norm import Epilogue
from agrikern.ops.norm_act.cpu import EpilogueArgs
from agrikern.parity.case import Shape
from agrikern.runtime import native
from agrikern.runtime.maps import MapSpec, new_map, widened
from agrikern.runtime.native import dense, layout, view

DIRECT, WINOGRAD, TRANSPOSED_WINOGRAD = range(3)  # Algorithm, in kernels.h
WINOGRAD_POINTS = {(1, 1): 36, (2, 2): 81}  # multiplies for a tile of 4×4 outputs, by stride
# In multiplies, as measured: to transform one point of one channel, and one 3×3 filter.
TRANSFORM_COST = 12
FILTER_COST = 200
NO_EPILOGUE_FIELDS = EpilogueArgs(Epilogue()).fields


def refusal(
    x: Tensor, sources: Sequence[Source], filter_: Filter, geometry: Geometry, trains: bool = True
) -> str | None:
    if x.dtype is torch.bfloat16 and native.library().has_amx:
        return "oneDNN runs bfloat16 convs on AMX"
    if geometry.groups > 1:
        return "oneDNN runs grouped convs"
    return "empty source" if any(not source.tensor.numel() for source in sources) else None


def _filter(weight: Tensor) -> tuple[int, ...]:
    """The Filter of kernels.h."""
    return (native.address(weight), *weight.shape, *weight.stride(), False)


def _turned_filter(weight: Tensor) -> tuple[int, ...]:
    """With its input and output channels swapped, and its taps reversed."""
    (outputs, inputs, *kernel) = weight.shape
    (output, input_, *taps) = weight.stride()
    return (native.address(weight), inputs, outputs, *kernel, input_, output, *taps, True)


def pack(weight: Tensor) -> Filter:
    wide = widened(weight)
    arguments = _filter(wide), native.DTYPES.index(weight.dtype)
    packed = wide.new_empty(native.library().packed_size(*arguments))
    native.call("pack_filter", *arguments, native.address(packed))
    return Filter(weight, packed, native.level())


def prefers_winograd(weight: Shape, geometry: Geometry, shape: Shape, dot: bool = False) -> bool:
    """`shape` is the result's. With `dot`, the direct conv does two multiplies at once."""
    if weight[2:] != (3, 3) or geometry.stride not in WINOGRAD_POINTS:
        return False
    direct, winograd = _costs(weight, geometry, shape, native.library(), torch.get_num_threads())
    return winograd * (2 if dot else 1) < direct


@functools.lru_cache(maxsize=256)
def _costs(
    weight: Shape, geometry: Geometry, shape: Shape, library: ModuleType, threads: int
) -> tuple[int, float]:
    """Of the direct conv and of Winograd's, in multiplies, with threads that stand idle counted."""
    in_channels = weight[1]
    out_channels = -(-weight[0] // library.lanes) * library.lanes
    batch, _, height, width = shape
    tiles = batch
    for size, dilation in zip((height, width), geometry.dilation, strict=True):
        tiles *= size // (4 * dilation) * dilation + min(size % (4 * dilation), dilation)
    # A task is a block of tiles and some panels. Each block transforms the filter again.
    panels = -(-out_channels // library.panel)
    blocks = min(-(-threads // panels), max(tiles // 4, 1))
    busy_share = min(blocks * panels / threads, 1)
    # A transform works on whole vectors, however few the channels.
    transforms = TRANSFORM_COST * (max(in_channels, 16) + max(out_channels, 16))
    per_tile = WINOGRAD_POINTS[geometry.stride] * (in_channels * out_channels + transforms)
    winograd = tiles * per_tile + FILTER_COST * blocks * in_channels * out_channels
    return 9 * batch * height * width * in_channels * out_channels, winograd / busy_share


def _has_dot(dtype: torch.dtype) -> bool:
    return dtype is torch.bfloat16 and native.library().has_dot()


def share_of_multiplies(x: Tensor, weight: Tensor, geometry: Geometry, out: Shape) -> float:
    """Those of the algorithm that this conv gets, over those of a direct conv."""
    is_ours = refusal(x, [Source(x)], Filter(weight), geometry) is None
    if is_ours and prefers_winograd(weight.shape, geometry, out, _has_dot(x.dtype)):
        return WINOGRAD_POINTS[geometry.stride] / (16 * 9)
    return 1


def bind_forward(
    sources: Sequence[tuple[MapSpec, bool]],
    filter_: Filter,
    geometry: Geometry,
    residual_spec: MapSpec | None,
    out_spec: MapSpec,
) -> Callable[..., Tensor]:
    """Each source is its map, and whether that is upsampled."""
    shape = filter_.weight.shape
    packed = filter_.packed if filter_.packed_for == native.level() else None
    winograd = prefers_winograd(shape, geometry, out_spec.shape, _has_dot(out_spec.dtype))
    method = geometry[:3], WINOGRAD if winograd else DIRECT
    layouts = [(layout(spec), upsample) for spec, upsample in sources]
    residual_layout = layout(residual_spec)
    out_layout = layout(out_spec)
    new_output = out_spec.allocator()
    packed_fields = (0, *shape, *filter_.weight.stride(), False)
    if packed is not None:
        dense(packed, native.library().packed_size(packed_fields, out_layout[0]))

    def forward(
        maps: Sequence[Tensor],
        weight: Tensor,
        epilogue: Epilogue,
        residual: Tensor | None,
        gains: Tensor | None = None,
    ) -> Tensor:
        """`gains` has one value per output pixel, which scales it before the residual is added."""
        if packed is not None:
            filter_args = packed_fields, packed.data_ptr()
        else:
            weight = weight if weight.dtype is torch.float32 else weight.float()
            filter_args = (weight.data_ptr(), *shape, *weight.stride(), False), 0
        inputs = []
        for x, (x_layout, upsample) in zip(maps, layouts, strict=True):
            inputs.append(((x.data_ptr(), *x_layout), upsample))
        args = EpilogueArgs(epilogue, 0 if gains is None else native.dense_floats(gains))
        added = (0 if residual is None else residual.data_ptr(), *residual_layout)
        out = new_output()
        written = (out.data_ptr(), *out_layout)
        native.call("conv_forward", inputs, *filter_args, *method, args.fields, added, written)
        return out

    return forward


def bind_backward(x_spec: MapSpec, filter_shape: Shape, geometry: Geometry) -> Callable[..., Any]:
    """As `pytorch.bind_backward`. The kernels are fp32, and autograd rounds what they give."""
    if _has_dot(x_spec.dtype):
        return pytorch.bind_backward(x_spec, filter_shape, geometry)
    batch, _, *size = x_spec.shape
    out_channels, _, *kernel = filter_shape
    out_shape = (batch, out_channels, *geometry.output_size(size, kernel))
    winograd = prefers_winograd(filter_shape, geometry, out_shape)
    weight_method = geometry[:3], kernel, winograd
    input_method = _input_gradient(filter_shape, geometry, x_spec.shape)
    new_grad_x = x_spec._replace(dtype=torch.float32).allocator()

    def gradients(
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        needs_grad_x: bool,
        needs_grad_weight: bool,
        is_spent: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        if x.dtype is not torch.float32:
            grad = channels_last(widened(grad))
            x = channels_last(widened(x))
            weight = widened(weight)
        grad_x = grad_weight = None
        grad_view = view(grad)
        if needs_grad_weight:  # first, while x is whole
            grad_weight = weight.new_empty(filter_shape) if winograd else new_map(weight)
            written = grad_weight.data_ptr()
            native.call("conv_weight_gradient", grad_view, view(x), *weight_method, written)
        if needs_grad_x and input_method:
            grad_x = x if is_spent else new_grad_x()
            inputs = [(grad_view, False)], _turned_filter(weight), 0, *input_method
            native.call("conv_forward", *inputs, NO_EPILOGUE_FIELDS, native.NO_MAP, view(grad_x))
        elif needs_grad_x:
            grad_x, _ = pytorch.backward(grad, x, weight, geometry, True, False)
        return grad_x, grad_weight

    return gradients


def _input_gradient(weight: Shape, geometry: Geometry, x: Shape) -> tuple[object, int] | None:
    """The geometry and algorithm of a conv with the turned filter, where a kernel covers it."""
    pad_y, pad_x = geometry.padding
    step_y, step_x = geometry.dilation
    padding = step_y * (weight[2] - 1) - pad_y, step_x * (weight[3] - 1) - pad_x
    full = geometry._replace(padding=padding)
    turned = (weight[1], weight[0], *weight[2:])
    if geometry.stride == (1, 1) and min(padding) >= 0:
        return full[:3], WINOGRAD if prefers_winograd(turned, full, x) else DIRECT
    # The alternative is PyTorch's, which is the faster only for an image's few channels.
    suits = weight[2:] == (3, 3) and weight[1] >= 8 and geometry.stride == (2, 2)
    if suits and padding == geometry.dilation in ((1, 1), (3, 3)):
        return full[:3], TRANSPOSED_WINOGRAD
    return None
