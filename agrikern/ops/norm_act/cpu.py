import torch
from torch import Tensor

from agrikern.ops.norm import Epilogue, Norm
from agrikern.runtime import native
from agrikern.runtime.maps import new_map
from agrikern.runtime.native import dense, view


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


def statistics(z: Tensor) -> Tensor:
    """[3, C]: the mean, and the biased and unbiased variances."""
    out = z.new_empty((3, z.shape[1]), dtype=torch.float32)
    native.call("batch_statistics", view(z, z.dtype), dense(out, out.numel()))
    return out


def tracked_statistics(z: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance. Updates the norm's running statistics."""
    mean, var, unbiased_var = statistics(z)
    norm.track(mean, unbiased_var)
    return mean, var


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
    sums = z.new_empty((2, z.shape[1]), dtype=torch.float32)
    inputs = view(grad, dtype), view(z, dtype), args.fields, from_batch, gated
    native.call("norm_act_backward", *inputs, view(grad_z, dtype), dense(sums, sums.numel()))
    return grad_z, sums
