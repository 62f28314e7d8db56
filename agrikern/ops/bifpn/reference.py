from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.conv.arguments import Source
from agrikern.ops.conv.reference import join

NORMALIZATIONS = ("none", "linear", "relu", "silu", "softmax")  # kernels know one by its position


def check_normalization(name: str) -> str:
    if name not in NORMALIZATIONS:
        raise ValueError(f"normalization must be one of {', '.join(NORMALIZATIONS)}, got {name!r}")
    return name


def normalize(weights: Tensor, normalization: str, eps: float) -> Tensor:
    if normalization == "none":
        return weights
    if normalization == "softmax":
        return weights.softmax(0)
    weights = F.relu(weights) if normalization == "relu" else weights
    return weights / ((F.silu(weights) if normalization == "silu" else weights).sum() + eps)


def weighted_sum(
    sources: Sequence[Source],
    weights: Tensor,
    normalization: str,
    eps: float,
    activation: Activation,
) -> Tensor:
    shares = normalize(weights, normalization, eps)
    first, *others = (join([source._replace(scale=shares[i])]) for i, source in enumerate(sources))
    return activation(sum(others, first))
