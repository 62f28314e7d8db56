"""The norm's kernels, bound to one shape. Every op that ends in a norm uses these."""

from types import ModuleType
from typing import Any

from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.layout import channels_last
from agrikern.ops.norm import Epilogue, Norm, with_operands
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
    ) -> None:
        """Only the settings of `norm` are kept. `out` is for a result inside a wider map."""
        self.z = z
        self.activation = activation
        self.eps = norm.eps if norm else 0.0
        self.from_batch = norm is not None and norm.uses_batch_statistics
        self._settings = with_operands(norm, None, None, None, None, None)
        self._is_tracked = norm is not None and norm.is_tracked_by_kernels
        momentum = float(norm.momentum or 0) if norm else 0.0
        self._statistics = kernels.bind_statistics(z, momentum)
        self.new_output = z.allocator()
        self.forward = kernels.bind_forward(z, residual, out or z.dense())
        self.backward = kernels.bind_backward(z, self.from_batch, gated=False)

    def epilogue(
        self, z: Tensor, gamma: Any, beta: Any, mean: Any, var: Any, batches: Any
    ) -> Epilogue:
        """For z, from the norm's operands. In training it takes z's statistics, and tracks them."""
        if self._is_tracked:
            mean, var, _ = self._statistics(z, mean, var, batches).unbind()
        elif self.from_batch:
            norm: Any = with_operands(self._settings, gamma, beta, mean, var, batches)
            mean, var, unbiased_var = self._statistics(z, None, None, None).unbind()
            norm.track(mean, unbiased_var)
        return Epilogue(mean, var, gamma, beta, self.eps, self.activation)

    def recompute(self, z: Tensor, mean: Any, var: Any, gamma: Any, beta: Any) -> Tensor:
        """The function of a recipe, where there is no residual."""
        epilogue = Epilogue(mean, var, gamma, beta, self.eps, self.activation)
        return self.forward(as_planned(z, self.z), epilogue, None, self.new_output())

    def gradients(
        self, grad: Tensor, z: Tensor, mean: Any, var: Any, gamma: Any, beta: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Of z, γ and β."""
        epilogue = Epilogue(mean, var, gamma, beta, self.eps, self.activation)
        grad_z, sums = self.backward(grad, channels_last(z), epilogue)
        grad_gamma, grad_beta = sums.unbind()
        return grad_z, grad_gamma, grad_beta


def as_planned(saved: Tensor, spec: MapSpec) -> Tensor:
    """A saved map with the strides that it had. Offloading may give it back with others."""
    if pixel_stride(saved) == spec.stride and saved.dtype is spec.dtype:
        return saved
    batch, channels, height, width = spec.shape
    wide = spec.dense((batch, spec.stride, height, width)).allocator()()
    return wide[:, :channels].copy_(saved)
