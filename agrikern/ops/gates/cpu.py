from typing import Any

import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.ops.gates.saved import Routed, Saved
from agrikern.runtime import native
from agrikern.runtime.maps import new_map
from agrikern.runtime.native import new_floats, view, whole


class _Spatial:
    """The struct of kernels.h in `fields`, beside the fp32 tensors that it points to."""

    def __init__(
        self, gate: SpatialGate | None, planes: Tensor | None, logits: Tensor | None
    ) -> None:
        self.tensors = [native.floats(t) for t in (gate[:2] if gate else (None, None))]
        options = (
            (gate.weight.shape[2], gate.max_first, gate.share_ties) if gate else (1, False, False)
        )
        self.fields = (*map(whole, self.tensors), *options, whole(planes), whole(logits))


def channel_gate(x: Tensor, mlp: ChannelGate) -> tuple[Tensor, Tensor]:
    batch, channels, _, _ = x.shape
    pooled, gate = new_floats(batch, 2, channels), new_floats(batch, channels)
    tensors = list(map(native.floats, mlp.tensors))
    fields = *map(whole, tensors), mlp.first.shape[0], mlp.slope, mlp.with_max, mlp.hard_sigmoid
    native.call(
        "channel_gate", view(x, x.dtype), fields, native.spans_of(x), whole(pooled), whole(gate)
    )
    return pooled, gate


def spatial_logits(x: Tensor, gate: Tensor, spatial: SpatialGate) -> tuple[Tensor, Tensor]:
    (batch, _, height, width), border = x.shape, spatial.weight.shape[2] - 1
    planes, logits = (
        new_floats(batch, 2, height + border, width + border),
        new_floats(batch, 1, height, width),
    )
    args = _Spatial(spatial, planes, logits)
    native.call("spatial_logits", view(x, x.dtype), whole(gate), args.fields)
    return planes, logits


def apply_gates(x: Tensor, saved: Saved) -> Tensor:
    out = new_map(x)
    native.call(
        "apply_gates", view(x, x.dtype), whole(saved.gate), whole(saved.logits), view(out, x.dtype)
    )
    return out


def logit_gradient(
    grad: Tensor, x: Tensor, saved: Saved, spatial: SpatialGate
) -> tuple[Tensor, Tensor]:
    grad_logits, ties = new_floats(2, len(x), 1, *x.shape[2:])
    args, maps = _Spatial(spatial, *saved[2:]), (view(grad, x.dtype), view(x, x.dtype))
    native.call(
        "logit_gradient", *maps, whole(saved.gate), args.fields, whole(grad_logits), whole(ties)
    )
    return grad_logits, ties


def spatial_conv_gradient(
    x: Tensor, saved: Saved, spatial: SpatialGate, grad_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """The planes' gradient, and parts of the weight's along the first dimension."""
    size, args = spatial.weight.shape[2], _Spatial(spatial, *saved[2:])
    padded = F.pad(grad_logits, (size // 2,) * 4).contiguous()
    grad_planes, partial = new_floats(len(x), 2, *x.shape[2:]), new_floats(len(x), 2, size, size)
    native.call(
        "spatial_conv_gradient",
        view(x, x.dtype),
        args.fields,
        *map(whole, (padded, grad_planes, partial)),
    )
    return grad_planes, partial


def _gradient_fields(
    grad: Tensor, x: Tensor, saved: Saved, spatial: _Spatial, routed: Routed, share_ties: bool
) -> Any:
    maps = view(grad, x.dtype), view(x, x.dtype)
    return (
        *maps,
        whole(saved.gate),
        whole(saved.pooled),
        spatial.fields,
        *map(whole, routed),
        share_ties,
    )


def gate_gradient(
    grad: Tensor,
    x: Tensor,
    saved: Saved,
    spatial: SpatialGate | None,
    routed: Routed,
    share_ties: bool,
) -> tuple[Tensor, Tensor]:
    """[B, spans, C] each: parts of the gate's gradient, and of each channel's ties."""
    spans, args = native.spans_of(x), _Spatial(spatial, *saved[2:])
    partial, ties = new_floats(2, len(x), spans, x.shape[1])
    fields = _gradient_fields(grad, x, saved, args, routed, share_ties)
    native.call("gate_gradient", fields, spans, whole(partial), whole(ties))
    return partial, ties


def input_gradient(
    grad: Tensor,
    x: Tensor,
    saved: Saved,
    spatial: SpatialGate | None,
    routed: Routed,
    share_ties: bool,
    grad_pooled: Tensor,
    ties: Tensor,
) -> Tensor:
    grad_x, args = new_map(x), _Spatial(spatial, *saved[2:])
    fields = _gradient_fields(grad, x, saved, args, routed, share_ties)
    native.call(
        "gated_input_gradient", fields, whole(grad_pooled), whole(ties), view(grad_x, x.dtype)
    )
    return grad_x
