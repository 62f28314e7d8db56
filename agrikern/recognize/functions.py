"""The PyTorch functions that a trace may hold. Any other leaves a block to its own code.

Each gives the same values in any layout, draws no random numbers, and has a result whose shape
follows from the shapes of its arguments.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Callable[..., Any]


def _named(names: str) -> frozenset[Function]:
    owners = (torch, Tensor, F, operator)
    found = (getattr(owner, name, None) for name in names.split() for owner in owners)
    return frozenset(x for x in found if callable(x) and not isinstance(x, type))


POINTWISE = _named(
    "add sub mul multiply div divide truediv true_divide floordiv floor_divide __floordiv__ mod "
    "remainder neg abs pow __pow__ __rpow__ __rsub__ __rdiv__ square sqrt rsqrt reciprocal exp log "
    "log1p sin cos erf floor ceil round sign clamp clip clamp_min clamp_max minimum maximum "
    "sigmoid tanh relu relu6 leaky_relu hardtanh hardsigmoid hardswish silu mish gelu elu selu "
    "celu softplus softsign lerp addcmul"
)
_OTHER_FRESH = _named(
    "eq ne lt le gt ge __eq__ __ne__ masked_fill prelu glu sum mean var std amax amin norm "
    "logsumexp cumsum softmax log_softmax normalize matmul bmm mm linear conv1d conv2d "
    "conv_transpose2d layer_norm group_norm rms_norm avg_pool1d avg_pool2d max_pool2d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d interpolate grid_sample pad "
    "pixel_shuffle pixel_unshuffle channel_shuffle cat concat stack repeat repeat_interleave roll "
    "flip gather index_select clone scaled_dot_product_attention zeros_like ones_like full_like "
    "new_zeros new_ones new_full zeros ones full arange linspace eye tensor"
)
FRESH = POINTWISE | _OTHER_FRESH
# Their results may share memory with an argument, or are tuples.
VIEWS = _named(
    "view view_as reshape reshape_as flatten unflatten permute transpose swapaxes movedim t "
    "squeeze unsqueeze expand expand_as narrow getitem __getitem__ chunk split unbind contiguous "
    "detach to type_as float half double bfloat16 long einsum meshgrid max min"
) | {Tensor.type}
RANDOM = _named("dropout dropout2d")

# Each has the function that gives its result in a tensor of its own.
IN_PLACE: dict[Function, Function] = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
    operator.ifloordiv: operator.floordiv,
    **{
        getattr(Tensor, f"{name}_"): getattr(Tensor, name)
        for name in ("add", "sub", "mul", "div", "clamp", "sigmoid", "tanh", "relu", "exp")
    },
    torch.relu_: torch.relu,
}
