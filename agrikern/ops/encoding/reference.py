import torch
from torch import Tensor

from agrikern.runtime.backend import without_autocast
from agrikern.runtime.maps import widened


def soft_encoding(x: Tensor, codewords: Tensor, scale: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, codewords.dtype)
    with without_autocast(x):
        pixels = widened(x).flatten(2).transpose(1, 2)
        codewords = widened(codewords)
        distances = pixels.square().sum(2, keepdim=True) + (
            codewords.square().sum(1) - 2 * (pixels @ codewords.t())
        )
        weights = (distances * scale).softmax(2)
        encoded = weights.transpose(1, 2) @ pixels - weights.sum(1)[:, :, None] * codewords
    return encoded.to(dtype)
