"""`depthwise_bn_act` is a conv like any other, and has `conv`'s reference."""

import torch
import torch.nn.functional as F
from torch import Tensor


def gated_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor) -> Tensor:
    return gate * F.conv2d(x, weight, bias, 1, weight.shape[2] // 2, groups=weight.shape[0])


def may_overflow(x: Tensor) -> bool:
    """In fp16, gnconv's product of five factors can pass 65,504 where its result does not."""
    return x.dtype is torch.float16
