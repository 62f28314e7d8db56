from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.activation import CODES
from agrikern.ops.norm import Epilogue
from agrikern.runtime import native
from agrikern.runtime.maps import MapSpec
from agrikern.runtime.native import layout, view

OVERWRITES_GRADIENT = True  # fresh pages cost more than the pass that fills them


class EpilogueArgs:
    """The struct of epilogue.h in `fields`, beside any fp32 copies that it points to."""

    __slots__ = ("copies", "fields")

    def __init__(self, epilogue: Epilogue, gains: int = 0) -> None:
        mean, var, weight, bias, eps, (kind, slope), gate, multiplies, _ = epilogue
        self.copies = []
        addresses = []
        for vector in (mean, var, weight, bias, gate):
            if vector is None:
                addresses.append(0)
                continue
            if vector.dtype is not torch.float32 or not vector.is_contiguous():
                vector = vector.float().contiguous()
                self.copies.append(vector)
            addresses.append(vector.data_ptr())
        gate_address = addresses.pop()
        self.fields = (*addresses, eps, CODES[kind], slope, gains, gate_address, multiplies)


def _new_rows(count: int, z: MapSpec) -> Callable[[], Tensor]:
    return partial(torch.empty, (count, z.shape[1]), dtype=torch.float32, device=z.device)


def bind_statistics(z_spec: MapSpec, momentum: float) -> Callable[..., Tensor]:
    """Gives [3, C]: the mean, and the biased and unbiased variances. Updates any running state."""
    z_layout = layout(z_spec)
    new_statistics = _new_rows(3, z_spec)

    def statistics(z: Tensor, mean: Any, var: Any, batches: Any) -> Tensor:
        out = new_statistics()
        if mean is None:
            tracking = (0, 0, 0, 0.0)
        else:
            tracking = (mean.data_ptr(), var.data_ptr(), batches.data_ptr(), momentum)
        native.call("batch_statistics", (z.data_ptr(), *z_layout), out.data_ptr(), tracking)
        return out

    return statistics


def bind_forward(
    z_spec: MapSpec, residual_spec: MapSpec | None, out_spec: MapSpec
) -> Callable[..., Tensor]:
    z_layout = layout(z_spec)
    residual_layout = layout(residual_spec)
    out_layout = layout(out_spec)

    def forward(z: Tensor, epilogue: Epilogue, residual: Tensor | None, out: Tensor) -> Tensor:
        args = EpilogueArgs(epilogue)
        native.call(
            "norm_act_forward",
            (z.data_ptr(), *z_layout),
            args.fields,
            (0 if residual is None else residual.data_ptr(), *residual_layout),
            (out.data_ptr(), *out_layout),
        )
        return out

    return forward


def bind_backward(z_spec: MapSpec, from_batch: bool, gated: bool) -> Callable[..., Any]:
    """Gives the gradient of z, and [2, C] with those of the weight and the bias."""
    dtype = z_spec.dtype
    grad_z_layout = layout(z_spec.dense())
    new_grad_z = z_spec.allocator()
    new_sums = _new_rows(2, z_spec)

    def backward(
        grad: Tensor, z: Tensor, epilogue: Epilogue, in_place: bool = False
    ) -> tuple[Tensor, Tensor]:
        args = EpilogueArgs(epilogue)
        is_dense = in_place and grad.is_contiguous(memory_format=torch.channels_last)
        grad_z = grad if is_dense else new_grad_z()
        sums = new_sums()
        inputs = view(grad, dtype), view(z, dtype), args.fields, from_batch, gated
        outputs = (grad_z.data_ptr(), *grad_z_layout), sums.data_ptr()
        native.call("norm_act_backward", *inputs, *outputs)
        return grad_z, sums

    return backward
