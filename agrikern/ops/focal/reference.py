from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Focus(NamedTuple):
    gamma: float
    positive: float  # α
    negative: float  # 1 − α
    pos_weight: float


def focal_loss(z: Tensor, t: Tensor, focus: Focus) -> Tensor:
    loss = F.binary_cross_entropy_with_logits(
        z, t, None, reduction="none", pos_weight=z.new_full((), focus.pos_weight)
    )
    if focus.gamma:
        miss = t * torch.sigmoid(-z) + (1 - t) * torch.sigmoid(z)  # 1 − p_t
        loss = loss * miss.clamp(min=torch.finfo(z.dtype).tiny) ** focus.gamma
    return loss * (t * focus.positive + (1 - t) * focus.negative)
