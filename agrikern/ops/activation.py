"""The activations that kernels fuse."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

# Kernels know a kind by its position. Each but the first is a function of `torch.nn.functional`.
KINDS = ("none", "silu", "relu", "leaky_relu", "gelu", "relu6", "hardsigmoid", "hardswish", "mish")
CODES = {kind: code for code, kind in enumerate(KINDS)}


class Activation(NamedTuple):
    kind: str = "none"
    slope: float = 0.01  # of leaky_relu

    @classmethod
    def of(cls, value: "Activation | str | None") -> "Activation":
        activation = value if isinstance(value, Activation) else cls(value or "none")
        if activation.kind not in KINDS:
            raise ValueError(f"activation must be one of {', '.join(KINDS)}, got {value!r}")
        return activation

    @property
    def code(self) -> int:
        return CODES[self.kind]

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind == "leaky_relu":
            return F.leaky_relu(x, self.slope)
        return x if self.kind == "none" else getattr(F, self.kind)(x)


IDENTITY = Activation()
