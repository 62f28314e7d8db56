import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.norm import Norm


def batch_norm_act(
    x: Tensor, norm: Norm | None, activation: Activation, residual: Tensor | None
) -> Tensor:
    if norm is not None:
        state = norm.running_mean, norm.running_var, norm.weight, norm.bias
        x = F.batch_norm(x, *state, norm.uses_batch_statistics, norm.count_batch(), norm.eps)
    y = activation(x)
    return y if residual is None else y + residual
