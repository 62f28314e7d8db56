import torch
from torch import Tensor

from agrikern.ops.atrous.arguments import POOL, Atrous, Pointwise
from agrikern.ops.atrous.reference import reflected
from agrikern.ops.atrous.saved import BlendGradients, Switched
from agrikern.ops.autograd import with_strides_of
from agrikern.ops.conv.arguments import Geometry
from agrikern.ops.layout import channels_last
from agrikern.ops.norm import NO_EPILOGUE, Epilogue
from agrikern.ops.norm_act.cpu import EpilogueArgs
from agrikern.runtime import native
from agrikern.runtime.maps import MapSpec, new_map
from agrikern.runtime.native import dense_floats, new_floats, view

BLENDS_IN_CONV = True


def _channel_sums(x: Tensor, pixel_weights: Tensor | None) -> Tensor:
    """[B, spans, C]: parts of Σ weight · x over each image."""
    spans = native.spans_of(x)
    sums = new_floats(len(x), spans, x.shape[1])
    native.call(
        "channel_sums", view(x, x.dtype), dense_floats(pixel_weights), spans, dense_floats(sums)
    )
    return sums


def _add_context(
    x: Tensor,
    offsets: Tensor,
    direction: Tensor | None,
    gains: Tensor | None,
    epilogue: Epilogue,
    out: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """epilogue(x + offsets + gains · direction). Without `gains`, also projects on `direction`."""
    vector = native.floats(direction)
    args = EpilogueArgs(epilogue)
    projected = (
        new_floats(len(x), 1, *x.shape[2:]) if direction is not None and gains is None else None
    )
    vectors = map(dense_floats, (offsets, vector, gains, projected))
    native.call("add_context", view(x, x.dtype), *vectors, args.fields, view(out, x.dtype))
    return out, projected


def _pooling_matrix(size: int, stride: int, device: torch.device) -> Tensor:
    """[outputs, size]: the reflected mean along one axis."""
    rows = reflected(torch.eye(size, device=device, dtype=torch.float32), dim=0)
    return rows.unfold(0, POOL, stride).mean(2)


def _context(x: Tensor, conv: Pointwise) -> tuple[Tensor, Tensor]:
    """Each image's mean and the offset that it gives, both [B, C]."""
    mean = _channel_sums(x, None).sum(1).div_(x.shape[2] * x.shape[3])
    return mean, torch.addmm(conv.bias.float(), mean, conv.weight.flatten(1).float().T)


def _context_gradients(
    grad: Tensor,
    mean: Tensor,
    conv: Pointwise,
    out: Tensor,
    direction: Tensor | None = None,
    grad_projected: Tensor | None = None,
) -> tuple[Tensor, Pointwise]:
    """Of x and of the conv, for u = x + conv(mean x) and u's projection on any direction."""
    grad_offsets = _channel_sums(grad, None).sum(1)
    if direction is not None and grad_projected is not None:
        grad_offsets.addcmul_(grad_projected.sum((2, 3)), direction.flatten())
    grad_weight = (grad_offsets.T @ mean).view(conv.weight.shape)
    spread = (grad_offsets @ conv.weight.flatten(1).float()).div_(grad.shape[2] * grad.shape[3])
    grad_x, _ = _add_context(grad, spread, direction, grad_projected, NO_EPILOGUE, out)
    return grad_x, Pointwise(with_strides_of(conv.weight, grad_weight), grad_offsets.sum(0))


class BoundPasses:
    """All of SAC but its two convs. The small tensors are fp32, so autocast must be off."""

    def __init__(self, x: MapSpec, out: MapSpec, kernel: torch.Size, geometry: Geometry) -> None:
        self._new_u = x.allocator()
        self._pool_rows = _pooling_matrix(x.shape[2], geometry.stride[0], x.device)
        self._pool_columns = _pooling_matrix(x.shape[3], geometry.stride[1], x.device).T

    def switched(self, x: Tensor, weights: Atrous) -> Switched:
        mean, offsets = _context(x, weights.pre_context)
        u, projected = _add_context(
            x, offsets, weights.switch.weight, None, NO_EPILOGUE, self._new_u()
        )
        assert projected is not None
        switch = (self._pool_rows @ (projected @ self._pool_columns)).add_(weights.switch.bias)
        return Switched(mean, u, switch.contiguous())

    def add_context_(self, o: Tensor, conv: Pointwise, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
        """The mean of o, and o after it has become epilogue(o + conv(that mean))."""
        mean, offsets = _context(o, conv)
        return mean, _add_context(o, offsets, None, None, epilogue, o)[0]

    def blend(
        self, near: Tensor, far: Tensor, switch: Tensor, conv: Pointwise, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        """What `add_context_` gives for the two branches' blend."""
        o = new_map(near)
        dtype = near.dtype
        native.call(
            "blend_forward",
            view(near, dtype),
            view(far, dtype),
            dense_floats(switch),
            view(o, dtype),
        )
        return self.add_context_(o, conv, epilogue)

    def blend_gradients(
        self, grad: Tensor, near: Tensor, far: Tensor, switch: Tensor, mean: Tensor, conv: Pointwise
    ) -> BlendGradients:
        grad, grad_conv = _context_gradients(grad, mean, conv, out=new_map(grad))
        grads = BlendGradients(
            near=new_map(near),
            far=grad,  # the kernel reads each value before it writes there
            switch=torch.empty_like(switch),
            post_context=grad_conv,
        )
        native.call(
            "blend_backward",
            *(view(x, near.dtype) for x in (grad, near, far)),
            dense_floats(switch),
            *(view(x, near.dtype) for x in (grads.near, grads.far)),
            dense_floats(grads.switch),
        )
        return grads

    def input_gradients(
        self,
        through_near: Tensor,
        through_far: Tensor,
        grad_switch: Tensor,
        switched: Switched,
        weights: Atrous,
    ) -> tuple[Tensor, Pointwise, Pointwise]:
        """Of x, the pre-context and the switch's conv. It overwrites `through_near`."""
        grad_u = channels_last(through_near.add_(through_far))
        direction = weights.switch.weight
        grad_projected = (self._pool_rows.T @ (grad_switch @ self._pool_columns.T)).contiguous()
        grad_direction = _channel_sums(switched.u, grad_projected).sum((0, 1))
        grad_x, grad_pre = _context_gradients(
            grad_u, switched.mean, weights.pre_context, grad_u, direction, grad_projected
        )
        grad_conv = Pointwise(grad_direction.view(direction.shape), grad_switch.sum().view(1))
        return grad_x, grad_pre, grad_conv
