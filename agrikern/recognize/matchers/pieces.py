"""Nodes that several kinds of block are made of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.activation import IDENTITY, Activation
from agrikern.ops.conv import Conv
from agrikern.ops.conv.arguments import Filter, Source
from agrikern.program.nodes import Add
from agrikern.recognize.scope import Scope


class Projection(NamedTuple):
    """The Values of a 1×1 conv."""

    weight: Any
    bias: Any

    @classmethod
    def of(cls, scope: Scope, *names: str) -> "Projection":
        """Linears or 1×1 convs of one input, side by side as one GEMM."""
        weights = [scope.weight(f"{name}.weight") for name in names]
        biases = [scope.weight(f"{name}.bias") for name in names]
        if len(names) == 1 and len(weights[0].shape) == 4:
            return cls(weights[0], biases[0])
        shape = (sum(weight.shape[0] for weight in weights), weights[0].shape[1], 1, 1)
        if len(names) == 1:
            return cls(scope.torch(_as_filter, weights[0], shape=shape), biases[0])
        weight = scope.torch(_stacked, *weights, shape=shape)
        if all(bias is None for bias in biases):
            return cls(weight, None)
        pairs = zip(weights, biases, strict=True)
        return cls(
            weight, scope.torch(_stacked, *(bias or scope.torch(_no_bias, w) for w, bias in pairs))
        )

    def scaled(self, scope: Scope, factors: Any) -> "Projection":
        """With one factor for each output channel."""
        weight = scope.torch(_scale_rows, self.weight, factors, shape=self.weight.shape)
        return Projection(weight, self.bias and scope.torch(torch.mul, self.bias, factors))

    def applied_to(self, x: Any, activation: Activation = IDENTITY) -> Conv:
        return Conv([Source(x)], Filter(self.weight), self.bias, activation=activation)


def _as_filter(weight: Tensor) -> Tensor:
    return weight[:, :, None, None]


def _stacked(*tensors: Tensor) -> Tensor:
    return torch.cat(tensors)


def _no_bias(weight: Tensor) -> Tensor:
    return weight.new_zeros(len(weight))


def _scale_rows(weight: Tensor, factors: Tensor) -> Tensor:
    return weight * factors[:, None, None, None]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, widens: bool) -> Tensor:
    """Over the channels of each pixel. PyTorch's kernel does that in one pass if they adjoin."""
    pixels = x.permute(0, 2, 3, 1)
    pixels = pixels.float() if widens else pixels
    return F.layer_norm(pixels, pixels.shape[3:], weight, bias, eps).permute(0, 3, 1, 2)


def add_scaled(x: Tensor, branch: Tensor, gamma: Tensor) -> Tensor:
    return torch.addcmul(x, branch, gamma[:, None, None])


def scaled_residual(scope: Scope, x: Any, gamma: Any, branch: Callable[[Any], Any]) -> Any:
    """x + γ ⊙ the branch, which is given the factors that its last conv must take, or None.

    γ starts near 1e-6, so in half precision it stays out of the conv's weights.
    """
    if gamma is None or scope.conv_dtype(gamma).itemsize >= 4:
        return scope.add(Add(x, branch(gamma)))
    return scope.torch(add_scaled, x, branch(None), gamma)


def mlp(scope: Scope, normed: Any, first: str, second: str, factors: Any) -> Any:
    """second(GELU(first(x))), for two Linears or 1×1 convs."""
    hidden = scope.add(Projection.of(scope, first).applied_to(normed, Activation("gelu")))
    narrow = Projection.of(scope, second)
    return scope.add((narrow.scaled(scope, factors) if factors else narrow).applied_to(hidden))
