import torch
from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.native import dense_floats, new_floats, view


def assign(x: Tensor, code_norms: Tensor, scale: Tensor, distances: Tensor) -> Tensor:
    """Turns x · codeword into the squared distance in place, and returns the softmax's weights."""
    weights = torch.empty_like(distances)
    native.call(
        "soft_assign",
        view(x),
        len(scale),
        *map(dense_floats, (code_norms, scale, distances, weights)),
    )
    return weights


def backward(
    x: Tensor,
    offsets: Tensor,
    scale: Tensor,
    distances: Tensor,
    weights: Tensor,
    terms: Tensor,
    grad_x: Tensor,
) -> Tensor:
    """Returns [B, N, 2K]: the weights beside the gradient U of the distances. Turns x · grad in
    `terms` into the terms of the scale's gradient, and starts `grad_x` at 2·x·ΣU."""
    mixed = new_floats(*weights.shape[:2], 2 * len(scale))
    matrices = map(dense_floats, (offsets, scale, distances, weights, terms, mixed))
    native.call("soft_assign_backward", view(x), len(scale), *matrices, view(grad_x))
    return mixed
