import torch
import torch.nn.functional as F
from torch import Tensor

from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.ops.gates.saved import LogitGradient, Saved
from agrikern.runtime import native
from agrikern.runtime.backend import without_autocast
from agrikern.runtime.maps import MapSpec
from agrikern.runtime.native import dense_floats, new_floats, view


class _Spatial:
    """The struct of kernels.h in `fields`, beside the fp32 tensors that it points to."""

    def __init__(
        self, gate: SpatialGate | None, planes: Tensor | None, logits: Tensor | None
    ) -> None:
        self.tensors = [native.floats(t) for t in (gate[:2] if gate else (None, None))]
        options = (
            (gate.weight.shape[2], gate.max_first, gate.share_ties) if gate else (1, False, False)
        )
        self.fields = (
            *map(dense_floats, self.tensors),
            *options,
            dense_floats(planes),
            dense_floats(logits),
        )


class BoundGates:
    def __init__(self, x: MapSpec, channel: ChannelGate, spatial: SpatialGate | None) -> None:
        self._new_map = x.allocator()

    def channel_gate(self, x: Tensor, mlp: ChannelGate) -> Saved:
        batch, channels, _, _ = x.shape
        pooled = new_floats(batch, 2, channels)
        gate = new_floats(batch, channels)
        tensors = list(map(native.floats, mlp.tensors))
        fields = (
            *map(dense_floats, tensors),
            mlp.first.shape[0],
            mlp.slope,
            mlp.with_max,
            mlp.hard_sigmoid,
        )
        native.call(
            "channel_gate",
            view(x, x.dtype),
            fields,
            native.spans_of(x),
            dense_floats(pooled),
            dense_floats(gate),
        )
        return Saved(pooled, gate)

    def spatial_logits(
        self, x: Tensor, gate: Tensor, spatial: SpatialGate
    ) -> tuple[Tensor, Tensor]:
        """The conv's input and its output."""
        batch, _, height, width = x.shape
        border = spatial.weight.shape[2] - 1
        planes = new_floats(batch, 2, height + border, width + border)
        logits = new_floats(batch, 1, height, width)
        args = _Spatial(spatial, planes, logits)
        native.call("spatial_logits", view(x, x.dtype), dense_floats(gate), args.fields)
        return planes, logits

    def apply(self, x: Tensor, saved: Saved) -> Tensor:
        out = self._new_map()
        gates = dense_floats(saved.gate), dense_floats(saved.logits)
        native.call("apply_gates", view(x, x.dtype), *gates, view(out, x.dtype))
        return out

    def logit_gradient(
        self, grad: Tensor, x: Tensor, saved: Saved, spatial: SpatialGate
    ) -> LogitGradient:
        found = LogitGradient(*new_floats(2, len(x), 1, *x.shape[2:]))
        args = _Spatial(spatial, saved.planes, saved.logits)
        maps = view(grad, x.dtype), view(x, x.dtype)
        native.call(
            "logit_gradient",
            *maps,
            dense_floats(saved.gate),
            args.fields,
            *map(dense_floats, found),
        )
        return found

    def gradients(
        self,
        grad: Tensor,
        x: Tensor,
        saved: Saved,
        channel: ChannelGate,
        spatial: SpatialGate | None,
        logits: LogitGradient,
        needs_grad_x: bool,
    ) -> list[Tensor | None]:
        """Of x, of the MLP's tensors, and of any spatial conv's weight and bias."""
        args = _Spatial(spatial, saved.planes, saved.logits)
        grad_planes = None
        conv_grads: list[Tensor | None] = []
        if spatial and logits.grad is not None:
            grad_planes, *conv_grads = _conv_gradients(x, spatial, args, logits.grad)
        maps = view(grad, x.dtype), view(x, x.dtype)
        routed = dense_floats(grad_planes), dense_floats(logits.ties), channel.share_ties
        fields = *maps, dense_floats(saved.gate), dense_floats(saved.pooled), args.fields, *routed

        spans = native.spans_of(x)
        partial_sums, partial_ties = new_floats(2, len(x), spans, x.shape[1])
        native.call(
            "gate_gradient", fields, spans, dense_floats(partial_sums), dense_floats(partial_ties)
        )
        grad_pooled, mlp_grads = _mlp_gradients(partial_sums.sum(1), saved, channel)
        if not needs_grad_x:
            return [None, *mlp_grads, *conv_grads]

        ties = partial_ties.sum(1) if channel.share_ties else partial_ties.amin(1)
        grad_pooled[:, 0] /= x.shape[2] * x.shape[3]
        if channel.share_ties:
            grad_pooled[:, 1] /= ties
        grad_x = self._new_map()
        native.call(
            "gated_input_gradient",
            fields,
            dense_floats(grad_pooled),
            dense_floats(ties),
            view(grad_x, x.dtype),
        )
        return [grad_x, *mlp_grads, *conv_grads]


def _conv_gradients(
    x: Tensor, spatial: SpatialGate, args: _Spatial, grad_logits: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Of the planes, the weight and the bias."""
    size = spatial.weight.shape[2]
    padded = F.pad(grad_logits, (size // 2,) * 4).contiguous()
    grad_planes = new_floats(len(x), 2, *x.shape[2:])
    partial = new_floats(len(x), 2, size, size)
    tensors = map(dense_floats, (padded, grad_planes, partial))
    native.call("spatial_conv_gradient", view(x, x.dtype), args.fields, *tensors)
    grad_bias = None if spatial.bias is None else grad_logits.sum().view(1)
    return grad_planes, partial.sum(0, keepdim=True), grad_bias


def _mlp_gradients(
    grad_gate: Tensor, saved: Saved, mlp: ChannelGate
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients of the pools, [B, 2, C], and of the MLP's tensors. All are a few kilobytes."""
    a = saved.gate
    pools = 1 + mlp.with_max
    slope = ((a > 0) & (a < 1)) / 6 if mlp.hard_sigmoid else a * (1 - a)
    # One row per image and pool.
    grad = (grad_gate * slope).repeat_interleave(pools, 0)
    inputs = saved.pooled[:, :pools].flatten(0, 1)
    first = mlp.first.flatten(1).float()
    second_grads: list[Tensor | None] = [None, None]
    with without_autocast(a):
        if mlp.second is not None:
            u = F.linear(inputs, first, None if mlp.first_bias is None else mlp.first_bias.float())
            second_grads = [
                (grad.T @ F.leaky_relu(u, mlp.slope)).view(mlp.second.shape),
                grad.sum(0),
            ]
            grad = grad @ mlp.second.flatten(1).float()
            grad = torch.where(u > 0, grad, grad * mlp.slope)
        grad_pooled = F.pad((grad @ first).view(len(a), pools, -1), (0, 0, 0, 2 - pools))
        return grad_pooled, [(grad.T @ inputs).view(mlp.first.shape), grad.sum(0), *second_grads]
