"""Batch normalisation's arguments, and the epilogue that kernels make of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from agrikern.ops.activation import IDENTITY, Activation
from agrikern.runtime.backend import is_plain
from agrikern.runtime.maps import cast, check_tensor, companion_dtypes


class Norm(NamedTuple):
    """The state of a BatchNorm2d, with the same meanings. Training updates the running tensors."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    eps: float = 1e-5
    momentum: float | None = 0.1
    training: bool = False
    num_batches_tracked: Tensor | None = None

    @classmethod
    def of(cls, bn: nn.BatchNorm2d) -> "Norm":
        """The module's own tensors and settings as they are now."""
        if bn.training and not bn.track_running_stats:
            return cls(bn.weight, bn.bias, eps=bn.eps, training=True)
        running = bn.running_mean, bn.running_var
        batches = bn.num_batches_tracked if bn.training else None
        return cls(bn.weight, bn.bias, *running, bn.eps, bn.momentum, bn.training, batches)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, self.running_mean, self.running_var

    @property
    def uses_batch_statistics(self) -> bool:
        return self.training or self.running_mean is None

    def check(self, size: Sequence[int], device: torch.device, dtype: torch.dtype) -> None:
        """For an input of this size."""
        if self.uses_batch_statistics and size[0] * size[2] * size[3] == 1:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {size}"
            )
        shape = (size[1],)
        dtypes = companion_dtypes(dtype)
        for name, tensor in zip(self._fields, self.tensors, strict=False):
            if tensor is not None:
                check_tensor(f"norm.{name}", tensor, shape, device, dtypes)
        if (self.running_mean is None) != (self.running_var is None):
            raise ValueError("norm needs both running_mean and running_var, or neither")

    @property
    def is_tracked_by_kernels(self) -> bool:
        """Whether its state is a training module's usual one. Any other is left to `track`."""
        mean = self.running_mean
        var = self.running_var
        batches = self.num_batches_tracked
        if not self.training or mean is None or var is None or batches is None:
            return False
        return (
            self.momentum is not None
            and (mean.dtype is var.dtype is torch.float32 or not mean.is_cpu)
            and mean.is_contiguous()
            and var.is_contiguous()
            and is_plain(batches)
            and (batches.dtype, batches.shape, batches.device) == (torch.int64, (), mean.device)
        )

    def count_batch(self) -> float:
        """Counts a training batch, and returns its weight in the running statistics."""
        batches = self.num_batches_tracked if self.training else None
        if batches is not None:
            batches.add_(1)
        if self.momentum is None:
            return 0.0 if batches is None else 1 / float(batches)
        return self.momentum

    def track(self, mean: Tensor, unbiased_var: Tensor) -> None:
        """Counts a batch, and moves the running statistics towards its own."""
        momentum = self.count_batch()
        if self.training and self.running_mean is not None and self.running_var is not None:
            # Through .data, as PyTorch's kernel does: a graph that holds them stays valid.
            running = [self.running_mean.data, self.running_var.data]
            batch = [cast(mean, running[0].dtype), cast(unbiased_var, running[1].dtype)]
            torch._foreach_lerp_(running, batch, momentum)


class Epilogue(NamedTuple):
    """act((z − mean) · weight / √(var + eps) + bias), per channel. None is the neutral value."""

    mean: Tensor | None = None
    var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    activation: Activation = IDENTITY
    # NAM's, [3, C] in fp32: y becomes y · σ((y − row 0) · row 1 + row 2)
    gate: Tensor | None = None
    multiplies: bool = False  # by the residual, as gnconv does; in the depthwise kernels only
    scale: Tensor | None = None  # weight / √(var + eps) in fp32, where a kernel has worked it out

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        return self.mean, self.var, self.weight, self.bias

    @property
    def saved(self) -> tuple[Tensor | None, ...]:
        """The SAVED tensors that backward needs."""
        return self.mean, self.var, self.weight, self.bias, self.scale


NO_EPILOGUE = Epilogue()
SAVED = len(NO_EPILOGUE.saved)


class Parts(NamedTuple):
    """How a GPU kernel cuts a map's pixels for their moments, which it gives as [2, C, total]:
    each part's mean, and its Σ(z − mean)²."""

    pixels: int  # of one group
    span: int  # pixels in each part but a group's last
    groups: int = 1

    @property
    def total(self) -> int:
        return self.groups * -(-self.pixels // self.span)


def check_norm(norm: object) -> None:
    if norm is not None and not isinstance(norm, Norm):
        raise TypeError(f"norm must be a Norm, such as Norm.of(bn), got {type(norm).__name__}")


def norm_operands(norm: Norm | None) -> tuple[Tensor | None, ...]:
    """γ, β, the running mean and variance, and the count of batches."""
    return (None,) * 5 if norm is None else (*norm.tensors, norm.num_batches_tracked)


def with_operands(norm: Norm | None, *operands: Tensor | None) -> Norm | None:
    """The same settings with other tensors, in the order of `norm_operands`."""
    if norm is None:
        return None
    weight, bias, mean, var, batches = operands
    return Norm(weight, bias, mean, var, norm.eps, norm.momentum, norm.training, batches)
