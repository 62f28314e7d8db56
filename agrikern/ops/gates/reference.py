import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.activation import IDENTITY
from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.ops.norm_act.reference import batch_norm_act


def _maximum(x: Tensor, dim: int, share_ties: bool) -> Tensor:
    """Not adaptive max pooling, whose backward pass raises in deterministic mode."""
    return x.amax(dim, keepdim=True) if share_ties else x.max(dim, keepdim=True)[0]


def channel_gate(x: Tensor, gate: ChannelGate) -> Tensor:
    pools = x.mean((2, 3))[:, None]  # [B, pools, C]
    if gate.with_max:
        pools = torch.cat((pools, _maximum(x.flatten(2), 2, gate.share_ties).mT), 1)
    logits = F.linear(pools, gate.first.flatten(1), gate.first_bias)
    if gate.second is not None:
        logits = F.linear(
            F.leaky_relu(logits, gate.slope), gate.second.flatten(1), gate.second_bias
        )
    logits = logits.sum(1, dtype=logits.dtype)[:, :, None, None]
    return F.hardsigmoid(logits) if gate.hard_sigmoid else logits.sigmoid()


def spatial_gate(x: Tensor, gate: SpatialGate) -> Tensor:
    planes = [x.mean(1, keepdim=True), _maximum(x, 1, gate.share_ties)]
    joined = torch.cat(planes[::-1] if gate.max_first else planes, 1)
    logits = F.conv2d(joined, gate.weight, gate.bias, padding=gate.weight.shape[2] // 2)
    return batch_norm_act(logits, gate.norm, IDENTITY, None).sigmoid()


def cbam(x: Tensor, channel: ChannelGate, spatial: SpatialGate | None) -> Tensor:
    x = x * channel_gate(x, channel)
    return x if spatial is None else x * spatial_gate(x, spatial)
