import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.norm import Norm
from agrikern.ops.norm_act.reference import batch_norm_act


def depthwise_bn_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation,
    residual: Tensor | None,
    stride: int,
    keep_input: bool,
) -> Tensor:
    z = F.conv2d(x, weight, bias, stride, weight.shape[2] // 2, groups=weight.shape[0])
    y = batch_norm_act(z, norm, activation, None)
    y = torch.cat((x, y), 1) if keep_input else y
    return y if residual is None else y + residual


def gated_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor) -> Tensor:
    return gate * F.conv2d(x, weight, bias, 1, weight.shape[2] // 2, groups=weight.shape[0])
