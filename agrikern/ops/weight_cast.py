"""Casts many conv weights on a GPU in one launch, and their gradients back in one.

The copies also take the layout that the convs read, so that none of those has to make its own.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.ops import dispatch
from agrikern.ops.autograd import Gradients, first_order
from agrikern.ops.depthwise.taps import tap_strides
from agrikern.parity import first_use
from agrikern.parity.case import Call, Case
from agrikern.runtime.backend import KernelError, needs_reference, report_failure
from agrikern.runtime.cuda_cast import MAX_ELEMENTS, Strides, copy_all, memory_order
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import matmul_dtypes
from agrikern.runtime.triton_launch import ceil_div, is_ampere_or_newer

ALIGNMENT = 128  # elements, so that each copy starts a cache line as a tensor of its own would


def read_strides(shape: Sequence[int], is_depthwise: bool) -> Strides:
    """Of a weight as its conv reads it: by taps, or channels-last."""
    _, channels, rows, columns = shape
    channels_last = (rows * columns * channels, 1, columns * channels, channels)
    return tap_strides(shape) if is_depthwise else channels_last


def is_ready(weight: Tensor, strides: Strides) -> bool:
    """Whether a conv can read this weight as it is."""
    has_layout = memory_order(weight.shape, weight.stride()) == memory_order(weight.shape, strides)
    return has_layout and matmul_dtypes(weight)[0] is weight.dtype


def has_kernel(weight: Tensor) -> bool:
    """Not for CPU tensors, even where the GPU's Triton kernels are interpreted on them."""
    dtypes = {weight.dtype, matmul_dtypes(weight)[0]}
    if weight.is_cpu or dispatch.backend_for(weight) != "gpu":
        return False
    if not dtypes.issubset(dispatch.GPU_DTYPES):
        return False
    if torch.bfloat16 in dtypes and not is_ampere_or_newer(weight.device):
        return False
    if needs_reference(weight) or not 0 < weight.numel() < MAX_ELEMENTS:
        return False
    try:
        return first_use.passed(FirstUse(), weight.new_empty(0, dtype=matmul_dtypes(weight)[0]))
    except KernelError as error:
        report_failure(str(error))
        return False


class _Buffer(NamedTuple):
    """Tensors side by side in one allocation."""

    dtype: torch.dtype
    shapes: list[torch.Size]
    strides: list[Strides]
    offsets: list[int]  # and the length of it all

    @classmethod
    def of(cls, dtype: torch.dtype, shapes: list[torch.Size], strides: list[Strides]) -> "_Buffer":
        lengths = (ceil_div(shape.numel(), ALIGNMENT) * ALIGNMENT for shape in shapes)
        return cls(dtype, shapes, strides, [0, *accumulate(lengths)])

    def allocate(self, like: Tensor) -> list[Tensor]:
        flat = like.new_empty(self.offsets[-1], dtype=self.dtype)
        return list(map(flat.as_strided, self.shapes, self.strides, self.offsets))


class WeightCast:
    """For weights of one device and dtype. It gives them in their convs' dtype, with `strides`."""

    def __init__(self, weights: Sequence[Tensor], strides: Sequence[Strides]) -> None:
        shapes = [weight.shape for weight in weights]
        self.copies = _Buffer.of(matmul_dtypes(weights[0])[0], shapes, list(strides))
        self.gradients = _Buffer.of(weights[0].dtype, shapes, list(map(_gradient_strides, weights)))

    def __call__(self, *weights: Tensor) -> tuple[Tensor, ...]:
        return _apply(self, *weights)


def _gradient_strides(weight: Tensor) -> Strides:
    """Autograd adopts a gradient that has its weight's strides, and copies any other."""
    if weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last):
        return weight.stride()
    return torch.empty(weight.shape, device="meta").stride()


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cast: WeightCast, *weights: Tensor) -> tuple[Tensor, ...]:
        copies = cast.copies.allocate(weights[0])
        copy_all(weights, copies)
        ctx.weight_cast = cast
        ctx.set_materialize_grads(False)
        pairs = zip(copies, weights, strict=True)
        ctx.mark_non_differentiable(*[copy for copy, weight in pairs if not weight.requires_grad])
        return tuple(copies)

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Any, *grads: Any) -> Gradients:
        present = [i for i, grad in enumerate(grads) if grad is not None]
        if not present:
            return None, *grads
        results = ctx.weight_cast.gradients.allocate(grads[present[0]])
        copy_all([grads[i] for i in present], [results[i] for i in present])
        return None, *[None if grad is None else results[i] for i, grad in enumerate(grads)]


_apply = direct_apply(_Cast)


def is_cast(node: Any) -> bool:
    """Whether this node of an autograd graph is one whose output i depends on input i alone."""
    return hasattr(node, "weight_cast")


def _cast_and_scale(self: Any, x: Tensor) -> list[Tensor]:
    weights = list(self.parameters())
    if needs_reference(x) or dispatch.backend_for(x) != "gpu":
        return [weight.to(x.dtype) * x for weight in weights]
    strides = [read_strides(weight.shape, weight is self.depthwise) for weight in weights]
    return [copy * x for copy in WeightCast(weights, strides)(*weights)]


class FirstUse:
    """What is checked on the user's card before the kernel is trusted."""

    name = "weight cast"

    @property
    def cases(self) -> list[Case]:
        def module() -> Call:
            shapes = {"dense": (29, 10, 3, 3), "pointwise": (7, 5, 1, 1), "depthwise": (9, 1, 5, 5)}
            return Call(_cast_and_scale, **shapes)

        return [Case("three-layouts", module, [(1, 1, 1, 1)])]
