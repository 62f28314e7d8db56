from typing import Any

import torch
from torch import Tensor

from agrikern.ops.activation import IDENTITY
from agrikern.ops.norm_act.reference import batch_norm_act
from agrikern.runtime.maps import widened


def shares(weight: Any) -> Tensor:
    sizes = widened(weight.detach()).abs()
    return sizes / sizes.sum().clamp(min=torch.finfo(sizes.dtype).tiny)


def nam(x: Tensor, norm: Any) -> Tensor:
    if norm.weight.shape[0] == 1:
        u = batch_norm_act(x.flatten(1, 2)[:, None], norm, IDENTITY, None).view(x.shape)
    else:
        u = batch_norm_act(x, norm, IDENTITY, None)
    return x * torch.sigmoid(u * shares(norm.weight).to(u.dtype)[:, None, None])


def apply_gate(y: Tensor, gate: Tensor | None) -> Tensor:
    """An Epilogue's `gate`, where no kernel takes it."""
    if gate is None:
        return y
    center, scale, shift = gate[:, :, None, None]
    return y * torch.sigmoid((y - center) * scale + shift).to(y.dtype)
