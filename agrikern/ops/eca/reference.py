import torch.nn.functional as F
from torch import Tensor


def efficient_channel_attention(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    means = x.mean((2, 3))[:, None]  # [B, 1, C]
    logits = F.conv1d(means, weight, bias, padding=weight.shape[2] // 2)
    return x * logits.sigmoid()[:, 0, :, None, None]
