"""Depthwise conv, BN, activation and residual. Beside its input, that is Ghost's cheap op."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from torch import Tensor

from agrikern.ops import norm_act
from agrikern.ops.activation import Activation
from agrikern.ops.conv.arguments import ConvArguments, Filter, Geometry, Source
from agrikern.ops.conv.one_pass import plan_in_one_pass, with_converted_operands
from agrikern.ops.conv.reference import conv_bn_act
from agrikern.ops.conv.two_passes import BoundConv, has_second_pass, plan_in_two_passes
from agrikern.ops.depthwise import taps
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import as_read, nchw_fallback_reason
from agrikern.ops.library import compilable
from agrikern.ops.norm import NO_EPILOGUE, Epilogue, Norm, check_norm
from agrikern.ops.operation import Run
from agrikern.runtime.backend import needs_reference
from agrikern.runtime.maps import (
    MapSpec,
    cast,
    check_map,
    check_tensor,
    is_channels_last,
    matmul_dtypes,
)

OP = Op("depthwise")


def depthwise_bn_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    activation: Activation | str | None = None,
    residual: Tensor | None = None,
    stride: int = 1,
    keep_input: bool = False,
) -> Tensor:
    """y + residual, where y = activation(norm(depthwise conv of x)), padded by half its size.

    `weight` is [C, 1, k, k] with k = 3, 5 or 7, and `stride` is 1 or 2. With `keep_input`, the
    result is (x ‖ y) + residual, of 2C channels.
    """
    check_norm(norm)
    if not needs_reference(weight):
        check_map("weight", weight)
    padding = weight.shape[2] // 2
    call = _Depthwise(
        sources=[Source(x)],
        filter=Filter(weight),
        bias=bias,
        geometry=Geometry((stride, stride), (padding, padding), groups=weight.shape[0]),
        norm=norm,
        activation=Activation.of(activation),
        residual=residual,
        concat_with_input=keep_input,
    )
    return call.run()


@compilable
@dataclass
class _Depthwise(ConvArguments):
    def reference(self, *operands: Any) -> Tensor:
        return conv_bn_act(self, *operands)

    def check(self) -> None:
        check_arguments(
            x=self.sources[0].tensor,
            weight=self.filter.weight,
            bias=self.bias,
            norm=self.norm,
            residual=self.residual,
            stride=self.geometry.stride[0],
            keep_input=self.concat_with_input,
        )

    def fallback_reason(self) -> str | None:
        return _fallback_reason(self)

    def plan(self) -> Run | None:
        return plan_depthwise(self)


def check_arguments(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    stride: int,
    keep_input: bool,
) -> None:
    check_map("x", x)
    check_map("weight", weight)
    batch, channels, height, width = x.shape
    size = weight.shape[2]
    if size not in (3, 5, 7):
        raise ValueError(f"weight must be 3×3, 5×5 or 7×7, got shape {tuple(weight.shape)}")
    if type(stride) is not int or stride not in ((1,) if keep_input else (1, 2)):
        raise ValueError(f"stride must be 1, or 2 without keep_input, got {stride!r}")
    dtype, dtypes = matmul_dtypes(x)
    check_tensor("weight", weight, (channels, 1, size, size), x.device, dtypes)
    if bias is not None:
        check_tensor("bias", bias, (channels,), x.device, dtypes)
    out_size = -(-height // stride), -(-width // stride)
    if norm:
        norm.check((batch, channels, *out_size), x.device, dtype)
    if residual is not None:
        shape = (batch, 2 * channels if keep_input else channels, *out_size)
        check_tensor("residual", residual, shape, x.device, (dtype,))


def _fallback_reason(call: ConvArguments) -> str | None:
    x = call.sources[0].tensor
    if call.concat_with_input and x.dtype is not matmul_dtypes(x)[0]:
        return "under autocast, the input's half would keep a wider dtype"
    if call.is_one_pass and not is_channels_last(call.filter.weight):
        return nchw_fallback_reason(x)
    return None


def plan_depthwise(call: ConvArguments) -> Run | None:
    x = call.sources[0].tensor
    dtype = matmul_dtypes(x)[0]
    sample = cast(x, dtype)
    kernels = OP.kernels(sample, unless=_fallback_reason(call))
    if kernels is None:
        return None
    x_spec, convert_x = as_read(x, dtype)
    residual, convert_residual = as_read(call.residual, dtype)
    out = x_spec.dense(call.result_shape)
    stride = call.geometry.stride[0]

    if call.is_one_pass:
        run = plan_in_one_pass(_with_epilogue(kernels, stride, out, call.concat_with_input), call)
    else:
        norm_kernels = norm_act.OP.kernels(sample) if has_second_pass(call) else None
        if has_second_pass(call) and norm_kernels is None:
            return None
        z = out.half().dense() if call.concat_with_input else out
        run = plan_in_two_passes(
            _bound_conv(kernels, stride, x_spec, z), norm_kernels, call, residual
        )
    snapshot: Any = call.filter.packed if call.filter.packed_for == taps.SNAPSHOT else None
    convert_weight = None if snapshot is None else lambda _: snapshot
    return with_converted_operands(run, convert_weight, convert_residual, [convert_x])


def _with_epilogue(kernels: ModuleType, stride: int, out: MapSpec, concat_with_input: bool) -> Run:
    new_output = out.allocator()

    def forward(
        maps: Sequence[Tensor], weight: Tensor, epilogue: Epilogue, residual: Any
    ) -> Tensor:
        y = new_output()
        kernels.forward(maps[0], weight, stride, epilogue, residual, y, concat_with_input)
        return y

    return forward


def _bound_conv(kernels: ModuleType, stride: int, x: MapSpec, z: MapSpec) -> BoundConv:
    with_epilogue = _with_epilogue(kernels, stride, z, concat_with_input=False)
    new_grad_x = x.allocator()

    def forward(maps: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        return with_epilogue(
            maps, weight, NO_EPILOGUE if bias is None else Epilogue(bias=bias), None
        )

    def backward(
        grad: Tensor,
        maps: Sequence[Tensor],
        weight: Tensor,
        needs_grad_maps: Sequence[bool],
        needs_grad_weight: bool,
        direct: Tensor | None,
        spent: Sequence[bool],
    ) -> tuple[Sequence[Tensor | None], Tensor | None]:
        grad_x = grad_weight = None
        if needs_grad_weight:  # first, while the map is whole
            grad_weight = kernels.weight_gradient(grad, maps[0], weight, stride)
        if needs_grad_maps[0]:
            out = maps[0] if spent[0] else new_grad_x()
            grad_x = kernels.input_gradient(grad, weight, stride, direct, out)
        return (grad_x,), grad_weight

    conv = BoundConv([x], z, forward, backward)
    if hasattr(kernels, "bind_channel_sums"):
        return replace(conv, bias_gradient=kernels.bind_channel_sums(z))
    return conv
