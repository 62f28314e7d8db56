import torch
from torch import Tensor

from agrikern.ops.norm import Epilogue
from agrikern.ops.norm_act.cpu import EpilogueArgs
from agrikern.runtime import native
from agrikern.runtime.maps import new_map
from agrikern.runtime.native import new_floats, view, whole

BLENDS_IN_CONV = True


def channel_sums(x: Tensor, pixel_weights: Tensor | None) -> Tensor:
    """[B, spans, C]: parts of Σ weight · x over each image."""
    spans = native.spans_of(x)
    sums = new_floats(len(x), spans, x.shape[1])
    native.call("channel_sums", view(x, x.dtype), whole(pixel_weights), spans, whole(sums))
    return sums


def add_context(
    x: Tensor,
    offsets: Tensor,
    direction: Tensor | None,
    gains: Tensor | None,
    epilogue: Epilogue,
    out: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """epilogue(x + offsets + gains · direction). Without `gains`, also projects on `direction`."""
    vector, args = native.floats(direction), EpilogueArgs(epilogue)
    projected = (
        new_floats(len(x), 1, *x.shape[2:]) if direction is not None and gains is None else None
    )
    vectors = map(whole, (offsets, vector, gains, projected))
    native.call("add_context", view(x, x.dtype), *vectors, args.fields, view(out, x.dtype))
    return out, projected


def blend(near: Tensor, far: Tensor, switch: Tensor) -> Tensor:
    out, dtype = new_map(near), near.dtype
    native.call(
        "blend_forward", view(near, dtype), view(far, dtype), whole(switch), view(out, dtype)
    )
    return out


def blend_backward(grad: Tensor, near: Tensor, far: Tensor, switch: Tensor) -> tuple[Tensor, ...]:
    grads, grad_switch = (new_map(near), new_map(far)), torch.empty_like(switch)
    views = [view(x, near.dtype) for x in (grad, near, far, *grads)]
    native.call("blend_backward", *views[:3], whole(switch), *views[3:], whole(grad_switch))
    return *grads, grad_switch
