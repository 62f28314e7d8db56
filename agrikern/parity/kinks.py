"""Finds where rounding can flip a gradient: at a ReLU's kink, or at a near-tie of a maximum.

Both sides of such a decision are right, so the parity rule must not count the difference.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

# Each returns a mask of the undecided outputs, and the outputs of the other decision.
Finder = Callable[..., tuple[Tensor, Tensor] | None]


def _relu(x: Tensor, margin: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return _leaky_relu(x, margin, 0.0)


def _leaky_relu(
    x: Tensor, margin: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> tuple[Tensor, Tensor]:
    return (x.abs() < margin) & (x != 0), torch.where(x > 0, x * negative_slope, x)


def _runner_up(x: Tensor, margin: Tensor, dim: Any) -> tuple[Tensor, Tensor]:
    """Exact ties follow a rule, so the runner-up is the next lower value."""
    best = x.amax(dim, keepdim=True)
    second = x.masked_fill(x == best, -torch.inf).amax(dim, keepdim=True)
    return best - second < margin, second


def _max_pool(
    x: Tensor, margin: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, **_: Any
) -> tuple[Tensor, Tensor]:
    size, step, (top, left) = _pair(kernel_size), _pair(stride or kernel_size), _pair(padding)
    padded = F.pad(x, (left, left, top, top), value=-torch.inf)
    windows = padded.unfold(2, size[0], step[0]).unfold(3, size[1], step[1]).flatten(4)
    return _runner_up(windows, margin, 4)


def _maximum(
    x: Tensor, margin: Tensor, dim: Any = (), *_: Any, **__: Any
) -> tuple[Tensor, Tensor] | None:
    return None if isinstance(dim, Tensor) else _runner_up(x, margin, dim)


def _global_max_pool(x: Tensor, margin: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return _runner_up(x, margin, (2, 3))


def _hard_sigmoid(x: Tensor, margin: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return (x.abs() - 3).abs() < margin, torch.where(x.abs() < 3, x.detach(), x) / 6


FINDERS: dict[Callable[..., Any], Finder] = {
    F.relu: _relu,
    torch.relu: _relu,
    Tensor.relu: _relu,
    F.leaky_relu: _leaky_relu,
    F.hardsigmoid: _hard_sigmoid,
    F.max_pool2d: _max_pool,
    F.adaptive_max_pool2d: _global_max_pool,
    **dict.fromkeys((torch.max, Tensor.max, torch.amax, Tensor.amax), _maximum),
}


class Kinks(TorchFunctionMode):
    """Treats each undecided element of a forward pass, and counts them.

    "poison" makes it NaN, which marks every output that depends on it. "flip" keeps its value and
    gives it the gradient of the other decision. `margin` is relative to the input's RMS.
    """

    def __init__(self, treatment: Literal["poison", "flip"], margin: float) -> None:
        super().__init__()
        self.treatment, self.margin, self.found = treatment, margin, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in FINDERS or not args[0].is_floating_point():
            return func(*args, **kwargs)
        x, *options = args
        margin = self.margin * x.detach().square().nanmean().sqrt()
        found = FINDERS[func](x.clone(), margin, *options, **kwargs)
        result = func(*args, **kwargs)
        out = result if isinstance(result, Tensor) else result[0]  # without the indices
        if found is None or out.numel() != found[1].numel():
            return result  # a form that no kernel of ours runs, such as ceil mode
        undecided, other = (tensor.reshape(out.shape) for tensor in found)
        self.found += int(undecided.sum())
        treated = other + (out - other).detach() if self.treatment == "flip" else torch.nan
        out = torch.where(undecided, treated, out)
        return out if isinstance(result, Tensor) else type(result)((out, result[1]))
