from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.conv.arguments import FIRST_MAP, ConvArguments, Source
from agrikern.ops.nam_gate.reference import apply_gate
from agrikern.ops.norm import with_operands
from agrikern.ops.norm_act.reference import batch_norm_act


def join(sources: Sequence[Source]) -> Tensor:
    """The one tensor that the sources stand for."""
    parts = []
    for x, upsample, scale in sources:
        x = x if scale is None else x * scale
        parts.append(F.interpolate(x, scale_factor=2.0) if upsample else x)
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def conv_bn_act(call: ConvArguments, *operands: Any) -> Tensor:
    """The call's settings on these operands. On a GPU the host's time here counts."""
    weight, bias, residual, gate, *norm = operands[:FIRST_MAP]
    is_whole = len(operands) == FIRST_MAP + 2 and not call.sources[0].upsample
    x = operands[FIRST_MAP] if is_whole else join(call.sources_among(operands))
    z = F.conv2d(x, weight, bias, *call.geometry)
    y = batch_norm_act(z, call.norm and with_operands(call.norm, *norm), call.activation, None)
    y = y if gate is None else apply_gate(y, gate)
    y = torch.cat((x, y), 1) if call.concat_with_input else y
    return y if residual is None else call.add(y, residual)
