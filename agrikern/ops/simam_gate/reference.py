import torch
from torch import Tensor

from agrikern.runtime.maps import widened


def simam(x: Tensor, regularizer: float) -> Tensor:
    """A plane of one pixel has a variance of 0."""
    wide = widened(x)
    others = x.shape[2] * x.shape[3] - 1 + 1e-12
    squares = (wide - wide.mean((2, 3), keepdim=True)).square()
    variance = squares.sum((2, 3), keepdim=True) / others + regularizer
    return (wide * torch.sigmoid(squares / (4 * variance) + 0.5)).to(x.dtype)
