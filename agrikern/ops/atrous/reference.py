import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.atrous.arguments import POOL, Atrous, dilated
from agrikern.ops.conv.arguments import Geometry, Pair
from agrikern.ops.norm import Norm
from agrikern.ops.norm_act.reference import batch_norm_act

STANDARD_EPS = 1e-5


def standardize(weight: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    """γ · (W − mean) / √(unbiased variance + 1e-5) + β per output channel, in fp32 or better."""
    rows = weight.flatten(1).to(torch.promote_types(weight.dtype, torch.float32))
    ratio = 1 - 1 / rows.shape[1]  # of the biased variance, which layer_norm uses, to the unbiased
    normal = F.layer_norm(rows, rows.shape[1:], eps=STANDARD_EPS * ratio).view(weight.shape)
    return torch.addcmul(beta.to(rows.dtype), normal, gamma.to(rows.dtype) * ratio**0.5)


def reflected(x: Tensor, dim: int) -> Tensor:
    """Padded for the mean. By slicing, since F.pad's backward pass raises in deterministic mode."""
    border = POOL // 2
    before = x.narrow(dim, 1, border)
    after = x.narrow(dim, -border - 1, border)
    return torch.cat((before.flip(dim), x, after.flip(dim)), dim)


def local_mean(x: Tensor, stride: Pair) -> Tensor:
    return F.avg_pool2d(reflected(reflected(x, dim=2), dim=3), POOL, stride)


def switchable_atrous_conv(
    x: Tensor, weights: Atrous, geometry: Geometry, norm: Norm | None, activation: Activation
) -> Tensor:
    near, far = weights.filters
    u = x + F.conv2d(x.mean((2, 3), keepdim=True), *weights.pre_context)
    switch = F.conv2d(local_mean(u, geometry.stride), *weights.switch)
    o = switch * F.conv2d(u, near.weight, None, *geometry)
    o = o + (1 - switch) * F.conv2d(u, far.weight, None, *dilated(geometry))
    y = o + F.conv2d(o.mean((2, 3), keepdim=True), *weights.post_context)
    return batch_norm_act(y, norm, activation, None)
