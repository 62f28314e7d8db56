"""Finds where rounding can flip a gradient: at a ReLU's kink, or at a near-tie of a maximum.

Both sides of such a decision are right, so the parity rule must not count the difference.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode


class Decision(NamedTuple):
    """One element for each of an op's outputs."""

    gap: Tensor  # how far the input is from the other decision; 0 for an exact tie
    other: Tensor  # has the gradient of the other decision


def _relu(x: Tensor, *_: Any, **__: Any) -> Decision:
    return _leaky_relu(x, negative_slope=0.0)


def _leaky_relu(x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Decision:
    return Decision(gap=x.abs(), other=torch.where(x > 0, x * negative_slope, x))


def _abs(x: Tensor) -> Decision:
    return Decision(gap=x.abs(), other=-x.abs())


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Decision | None:
    return _relu(x - min) if isinstance(min, int | float) and max is None else None


def _hard_sigmoid(x: Tensor, *_: Any, **__: Any) -> Decision:
    return Decision(gap=(x.abs() - 3).abs(), other=torch.where(x.abs() < 3, x.detach(), x) / 6)


def _hard_swish(x: Tensor, *_: Any, **__: Any) -> Decision:
    outside = torch.where(x > 0, x, x.detach())
    return Decision(
        gap=(x.abs() - 3).abs(), other=torch.where(x.abs() < 3, outside, x * (x + 3) / 6)
    )


def _relu6(x: Tensor, *_: Any, **__: Any) -> Decision:
    return _hard_tanh(x, min_val=0.0, max_val=6.0)


def _hard_tanh(
    x: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Decision:
    gap = torch.minimum((x - min_val).abs(), (x - max_val).abs())
    return Decision(gap=gap, other=torch.where((min_val < x) & (x < max_val), x.detach(), x))


def _larger(x: Tensor, other: Tensor) -> Decision:
    return Decision(gap=(x - other).abs(), other=torch.minimum(x, other))


def _smaller(x: Tensor, other: Tensor) -> Decision:
    return Decision(gap=(x - other).abs(), other=torch.maximum(x, other))


def _runner_up(x: Tensor, dim: Any) -> Decision:
    """Exact ties follow a rule, so the runner-up is the next lower value."""
    best = x.amax(dim, keepdim=True)
    second = x.masked_fill(x == best, torch.finfo(x.dtype).min).amax(dim, keepdim=True)
    return Decision(gap=best - second, other=second)


def _max_pool(
    x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *_: Any, **__: Any
) -> Decision:
    height, width = _pair(kernel_size)
    row_step, column_step = _pair(stride or kernel_size)
    top, left = _pair(padding)
    padded = F.pad(x, (left, left, top, top), value=torch.finfo(x.dtype).min)
    windows = padded.unfold(-2, height, row_step).unfold(-2, width, column_step)
    return _runner_up(windows.flatten(-2), dim=-1)


def _maximum(x: Tensor, dim: Any = (), *_: Any, **__: Any) -> Decision:
    return _larger(x, dim) if isinstance(dim, Tensor) else _runner_up(x, dim)


def _global_max_pool(x: Tensor, *_: Any, **__: Any) -> Decision:
    return _runner_up(x, dim=(-2, -1))


DECISIONS: dict[Callable[..., Any], Callable[..., Decision | None]] = {
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _relu),
    F.leaky_relu: _leaky_relu,
    F.hardsigmoid: _hard_sigmoid,
    F.hardswish: _hard_swish,
    F.relu6: _relu6,
    F.hardtanh: _hard_tanh,
    Tensor.abs: _abs,
    Tensor.clamp: _clamp,
    torch.maximum: _larger,
    torch.minimum: _smaller,
    F.max_pool2d: _max_pool,
    F.adaptive_max_pool2d: _global_max_pool,
    **dict.fromkeys((torch.max, Tensor.max, torch.amax, Tensor.amax), _maximum),
}


def _magnitude(x: Tensor, out: Tensor) -> Tensor:
    """What rounding errors are proportional to: the value, or its channel's RMS if that is more."""
    has_channels = x.ndim == out.ndim > 2 and x.shape[1] == out.shape[1]
    pixels = (0, *range(2, x.ndim))
    power = x.square().mean(pixels, keepdim=True) if has_channels else x.square().mean()
    return torch.maximum(out.abs(), power.sqrt()).clamp(min=torch.finfo(x.dtype).tiny)


class Kinks(TorchFunctionMode):
    """Lists the decisions of a forward pass whose gap is under `margin`, and flips chosen ones.

    Gaps are relative to the size of the values. A decision is known by its gap, so all the
    windows of a pool in which the same two values compete are one decision. A flipped output keeps
    its value, and gets the gradient of the other side.
    """

    def __init__(self, margin: float, flipped: Sequence[float] = ()) -> None:
        super().__init__()
        self.margin = margin
        self.flipped = flipped
        self.gaps: list[Tensor] = []

    def undecided(self) -> list[float]:
        """The distinct gaps, from the narrowest."""
        return torch.cat(self.gaps).detach().unique().tolist() if self.gaps else []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in DECISIONS or not args or not args[0].is_floating_point():
            return func(*args, **kwargs)
        x, *options = args
        x = x.clone()  # `func` may work in place
        decision = DECISIONS[func](x, *options, **kwargs)
        result = func(*args, **kwargs)
        out = result if isinstance(result, Tensor) else result[0]  # without the indices
        if decision is None or out.numel() != decision.gap.numel():
            return result  # a form that no kernel of ours runs, such as ceil mode
        gap = decision.gap.reshape(out.shape) / _magnitude(x.detach(), out.detach())
        undecided = (gap > 0) & (gap < self.margin)
        if not undecided.any():
            return result
        self.gaps.append(gap[undecided])
        if not self.flipped:
            return result
        other = decision.other.reshape(out.shape)
        chosen = torch.isin(gap, gap.new_tensor(self.flipped))
        out = torch.where(chosen, out.detach() + (other - other.detach()), out)
        return out if isinstance(result, Tensor) else type(result)((out, result[1]))
