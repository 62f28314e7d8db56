import torch
from torch import Tensor

from agrikern.ops.norm import UNTRACKED, Epilogue, Tracking
from agrikern.runtime import native
from agrikern.runtime.maps import new_map
from agrikern.runtime.native import dense, fresh_view, view


class EpilogueArgs:
    """The struct of epilogue.h in `fields`, beside the fp32 vectors that it points to."""

    def __init__(self, epilogue: Epilogue, channels: int, gains: int = 0) -> None:
        self.vectors = list(map(native.floats, epilogue.tensors))
        addresses = [dense(vector, channels) for vector in self.vectors]
        activation, gate = epilogue.activation, dense(epilogue.gate, 3 * channels)
        self.fields = (
            *addresses,
            epilogue.eps,
            activation.code,
            activation.slope,
            gains,
            gate,
            epilogue.multiplies,
        )


def statistics(z: Tensor, tracking: Tracking = UNTRACKED) -> Tensor:
    """[3, C]: the mean, and the biased and unbiased variances."""
    (mean, var, batches, momentum), channels = tracking, z.shape[1]
    out = native.new_floats(3, channels)
    state = dense(mean, channels), dense(var, channels), dense(batches, 1, torch.int64), momentum
    native.call("batch_statistics", view(z, z.dtype), out.data_ptr(), state)
    return out


def forward(z: Tensor, epilogue: Epilogue, residual: Tensor | None, out: Tensor) -> Tensor:
    args, dtype = EpilogueArgs(epilogue, z.shape[1]), z.dtype
    native.call(
        "norm_act_forward", view(z, dtype), args.fields, view(residual, dtype), view(out, dtype)
    )
    return out


def backward(
    grad: Tensor, z: Tensor, epilogue: Epilogue, from_batch: bool, gated: bool = False
) -> tuple[Tensor, Tensor]:
    """The gradient of z, and [2, C] with those of the weight and the bias."""
    grad_z, args, dtype = new_map(z), EpilogueArgs(epilogue, z.shape[1]), z.dtype
    sums = native.new_floats(2, z.shape[1])
    inputs = view(grad, dtype), view(z, dtype), args.fields, from_batch, gated
    native.call("norm_act_backward", *inputs, fresh_view(grad_z), sums.data_ptr())
    return grad_z, sums
