from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.conv.arguments import ConvArguments, Source
from agrikern.ops.norm_act.reference import batch_norm_act
from agrikern.ops.norm_gate.reference import apply_gate


def join(sources: Sequence[Source]) -> Tensor:
    """The one tensor that the sources stand for."""
    parts = []
    for x, upsample, scale in sources:
        x = x if scale is None else x * scale
        parts.append(F.interpolate(x, scale_factor=2.0) if upsample else x)
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def conv_bn_act(call: ConvArguments) -> Tensor:
    x = join(call.sources)
    z = F.conv2d(x, call.filter.weight, call.bias, *call.geometry)
    y = apply_gate(batch_norm_act(z, call.norm, call.activation, None), call.gate)
    y = torch.cat((x, y), 1) if call.concat_with_input else y
    return y if call.residual is None else call.add(y, call.residual)
