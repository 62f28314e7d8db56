"""Depthwise conv, BN, activation and residual. Beside its input, that is Ghost's cheap op."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from agrikern.ops import norm_act
from agrikern.ops.activation import Activation
from agrikern.ops.autograd import only_needed
from agrikern.ops.depthwise import reference
from agrikern.ops.dispatch import Op
from agrikern.ops.layout import channels_last, conversion_loses, in_layout
from agrikern.ops.norm import Epilogue, Norm, check_norm, inference_epilogue
from agrikern.ops.rebuild import hold, is_rebuilding, offer
from agrikern.runtime.backend import needs_graph, needs_reference
from agrikern.runtime.maps import (
    cast,
    check_map,
    check_tensor,
    is_channels_last,
    matmul_dtypes,
    new_map,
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
    activation = Activation.of(activation)
    check_norm(norm)
    arguments = x, weight, bias, norm, activation, residual, stride, keep_input
    tensors = x, weight, bias, residual, *(norm.tensors if norm else ())
    if needs_reference(*tensors):
        return reference.depthwise_bn_act(*arguments)
    dtype, shape = check_arguments(x, weight, bias, norm, residual, stride, keep_input)
    in_one_pass = not needs_graph(*tensors) and not (norm and norm.uses_batch_statistics)
    unless = conversion_loses(x) if in_one_pass and not is_channels_last(weight) else None
    if keep_input and x.dtype is not dtype:
        unless = "under autocast, the input's half would keep a wider dtype"
    source = cast(x, dtype)
    kernels = OP.kernels(source, unless=unless)
    norm_kernels = kernels if in_one_pass or not kernels else norm_act.OP.kernels(source)
    if kernels is None or norm_kernels is None:
        return reference.depthwise_bn_act(*arguments)

    source = channels_last(source)
    residual = None if residual is None else channels_last(residual)
    if in_one_pass:
        out = new_map(source, shape)
        (copy, y), (copy_residual, rest) = _halves(out, keep_input), _halves(residual, keep_input)
        epilogue = inference_epilogue(bias, norm, activation)
        kernels.forward(source, weight, stride, epilogue, rest, y, copy_residual, copy)
    else:
        z = new_map(source, (shape[0], x.shape[1], *shape[2:]))
        kernels.forward(source, weight, stride, Epilogue(bias=bias), None, z)
        epilogue, from_batch = norm_act.prepare(norm_kernels, z, norm, activation)
        plan = _Plan(kernels, norm_kernels, stride, keep_input, from_batch, shape)
        out = _Depthwise.apply(plan, z, source, weight, bias, residual, *epilogue)
        if residual is None and is_rebuilding():
            kept = hold(source) if keep_input else lambda: z
            offer(out, lambda: plan.finish(z, kept(), epilogue, None))
    return in_layout(out, is_channels_last(x) or is_channels_last(weight))


def check_arguments(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    stride: int,
    keep_input: bool,
) -> tuple[torch.dtype, tuple[int, ...]]:
    """Returns the dtype of the conv, and the shape of the result."""
    check_map("x", x)
    check_map("weight", weight)
    (batch, channels, height, width), size = x.shape, weight.shape[2]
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
    shape = (batch, 2 * channels if keep_input else channels, *out_size)
    if residual is not None:
        check_tensor("residual", residual, shape, x.device, (dtype,))
    return dtype, shape


def _halves(x: Tensor | None, keep_input: bool) -> tuple[Any, Any]:
    """The channels that hold the input, if it is kept, and those that hold the conv's result."""
    return (None, x) if x is None or not keep_input else x.chunk(2, 1)  # type: ignore[return-value]


class _Plan(NamedTuple):
    kernels: ModuleType
    norm_kernels: ModuleType
    stride: int
    keep_input: bool
    from_batch: bool
    shape: tuple[int, ...]

    def finish(self, z: Tensor, x: Tensor, epilogue: Epilogue, residual: Tensor | None) -> Tensor:
        out = new_map(z, self.shape)
        (copy, y), (copy_residual, rest) = (_halves(t, self.keep_input) for t in (out, residual))
        self.norm_kernels.forward(z, epilogue, rest, y)
        if self.keep_input:
            self.norm_kernels.forward(x, Epilogue(), copy_residual, copy)
        return out


class _Depthwise(torch.autograd.Function):
    """Given the conv's output z, which its statistics needed first."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: _Plan,
        z: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        *fields: Any,
    ) -> Tensor:
        epilogue = Epilogue(*fields)
        ctx.save_for_backward(z, x, weight, *epilogue.tensors)
        ctx.plan, ctx.scalars = plan, fields[4:]
        return plan.finish(z, x, epilogue, residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (z, x, weight, *tensors), plan = ctx.saved_tensors, ctx.plan
        of_x, of_weight, of_bias = ctx.needs_input_grad[2:5]
        grad = channels_last(grad)
        direct, through = _halves(grad, plan.keep_input)
        epilogue = Epilogue(*tensors, *ctx.scalars)
        grad_z, norm_grads = plan.norm_kernels.backward(through, z, epilogue, plan.from_batch)
        grads = (
            *(None, None),
            plan.kernels.input_gradient(grad_z, weight, plan.stride, direct, new_map(x))
            if of_x
            else None,
            plan.kernels.weight_gradient(grad_z, x, weight, plan.stride) if of_weight else None,
            grad_z.sum((0, 2, 3), dtype=torch.float32) if of_bias else None,
            *(grad, None, None, *norm_grads),
        )
        return only_needed(ctx, grads)
