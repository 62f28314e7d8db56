"""The norm's kernels, bound to one shape. Every op that ends in a norm uses these."""

from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.layout import channels_last
from agrikern.ops.norm import Epilogue, Norm, Parts, with_operands
from agrikern.runtime.maps import MapSpec, pixel_stride


class BoundNorm:
    """activation(norm(z)) + residual, forward and backward."""

    def __init__(
        self,
        kernels: ModuleType,
        z: MapSpec,
        norm: Norm | None,
        activation: Activation,
        residual: MapSpec | None = None,
        out: MapSpec | None = None,
        parts: Parts | None = None,
        owns_gradient: bool = False,
    ) -> None:
        """Only the settings of `norm` are kept. `out` is for a result inside a wider map, and
        `parts` for a z whose GPU kernel also gives its moments. With `owns_gradient`, a CPU writes
        the gradient of z over that of the result."""
        self.z = z
        self.activation = activation
        self.eps = norm.eps if norm else 0.0
        self.from_batch = norm is not None and norm.uses_batch_statistics
        self._settings = with_operands(norm, None, None, None, None, None)
        self._is_tracked = norm is not None and norm.is_tracked_by_kernels
        momentum = float(norm.momentum or 0) if norm else 0.0
        self._has_table = hasattr(kernels, "bind_table")
        if self._has_table:
            self._statistics = kernels.bind_table(z, momentum, self.eps, parts)
        else:
            self._statistics = kernels.bind_statistics(z, momentum)
        self.new_output = z.allocator()
        self.forward = kernels.bind_forward(z, residual, out or z.dense())
        self.backward = kernels.bind_backward(z, self.from_batch, gated=False)
        if owns_gradient and kernels.OVERWRITES_GRADIENT:
            self.backward = partial(self.backward, in_place=True)

    def epilogue(
        self,
        z: Tensor,
        gamma: Any,
        beta: Any,
        mean: Any,
        var: Any,
        batches: Any,
        moments: Tensor | None = None,
    ) -> Epilogue:
        """For z, from the norm's operands. In training it takes z's statistics, and tracks them."""
        if not self.from_batch:
            return self.restored(mean, var, gamma, beta)
        running = (mean, var, batches) if self._is_tracked else (None, None, None)
        for_table = (gamma, moments) if self._has_table else ()
        rows = self._statistics(z, *running, *for_table).unbind()
        batch_mean, batch_var, unbiased_var, *scale = rows
        if not self._is_tracked:
            norm: Any = with_operands(self._settings, gamma, beta, mean, var, batches)
            norm.track(batch_mean, unbiased_var)
        return self.restored(batch_mean, batch_var, gamma, beta, *scale)

    def restored(self, mean: Any, var: Any, gamma: Any, beta: Any, scale: Any = None) -> Epilogue:
        """The epilogue whose `saved` or `tensors` these are."""
        return Epilogue(mean, var, gamma, beta, self.eps, self.activation, scale=scale)

    def recompute(self, z: Tensor, *saved: Any) -> Tensor:
        """The function of a recipe, where there is no residual."""
        return self.forward(as_planned(z, self.z), self.restored(*saved), None, self.new_output())

    def gradients(self, grad: Tensor, z: Tensor, *saved: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Of z, γ and β."""
        grad_z, sums = self.backward(grad, channels_last(z), self.restored(*saved))
        grad_gamma, grad_beta = sums.unbind()
        return grad_z, grad_gamma, grad_beta


def as_planned(saved: Tensor, spec: MapSpec) -> Tensor:
    """A saved map with the strides that it had. Offloading may give it back with others."""
    if pixel_stride(saved) == spec.stride and saved.dtype is spec.dtype:
        return saved
    batch, channels, height, width = spec.shape
    wide = spec.dense((batch, spec.stride, height, width)).allocator()()
    return wide[:, :channels].copy_(saved)
