import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.coordinate.arguments import CoordinateGate
from agrikern.ops.norm_act.reference import batch_norm_act


def coordinate_attention(x: Tensor, gate: CoordinateGate) -> Tensor:
    means = torch.cat((x.mean(3), x.mean(2)), 2)[..., None]  # [B, C, H + W, 1]
    squeezed = F.conv2d(means, gate.squeeze, gate.squeeze_bias)
    hidden = batch_norm_act(squeezed, gate.norm, gate.activation, None)
    rows, columns = hidden.split_with_sizes(x.shape[2:], 2)
    row_gates = F.conv2d(rows, gate.rows, gate.rows_bias).sigmoid()
    column_gates = F.conv2d(columns, gate.columns, gate.columns_bias).sigmoid()
    return x * column_gates.transpose(2, 3) * row_gates
