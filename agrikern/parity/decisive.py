"""Moves a check's inputs away from kinks, so that every right kernel takes the same decisions.

In bf16, rounding flips enough maxima and ReLUs to put PyTorch's own gradients 20% to 40% off, and
twice that would let almost any fault pass.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from agrikern.parity.kinks import Kinks
from agrikern.parity.runs import Setting, float_tensors
from agrikern.runtime.backend import use_backend

MAX_STEPS = 60
PATIENCE = 8  # steps that bring no better input
OVERSHOOT = 1.5  # gaps are pushed to this many margins, so that they clear one in a few steps
MOMENTUM = 0.5


class Decisive(NamedTuple):
    inputs: tuple[Any, ...]
    undecided: int  # elements whose gap is still under the margin
    output_shapes: list[torch.Size]


def margin_of(dtype: torch.dtype) -> float:
    """The widest gap that rounding closes in a block of a few layers, relative to the values."""
    return max(1e-5, 4 * torch.finfo(dtype).eps)


def decisive_inputs(
    module: nn.Module, inputs: Sequence[Any], setting: Setting, exact: Setting
) -> Decisive:
    """Inputs near the given ones with the fewest gaps under the margin: mostly none.

    It is gradient descent on ½·Σ(goal − gap)² over the gaps under the goal, with Polyak's step,
    2·loss / ‖gradient‖², which needs no learning rate. That step is too long where some gap cannot
    be widened, so it is damped whenever the loss rises.
    """
    margin = margin_of(setting.dtype)
    goal = OVERSHOOT * margin
    search = replace(exact, dtype=torch.float32) if setting.dtype.itemsize == 2 else exact
    twin = search.module(module).requires_grad_(False)
    position = search.inputs(inputs, channels_last=False)
    leaves = float_tensors(position)
    velocities = [torch.zeros_like(x) for x in leaves]
    longest_step = goal * math.hypot(*(float(x.detach().norm()) for x in leaves))
    best: Decisive | None = None
    damping = 1.0
    last_loss = math.inf
    best_step = 0
    for step in range(MAX_STEPS):
        candidate = setting.inputs(position, channels_last=False)  # rounded as the check sees it
        rounded = search.inputs(candidate, channels_last=False)
        variables = float_tensors(rounded)
        with use_backend("reference"), search.forward_pass(), Kinks(goal) as kinks:
            shapes = [y.shape for y in float_tensors(twin(*rounded))]
        with torch.enable_grad():
            gaps = torch.cat(kinks.gaps) if kinks.gaps else torch.empty(0)
            loss = (goal - gaps).square().sum() / 2
        narrow = int((gaps < margin).sum())
        if best is None or narrow < best.undecided:
            best = Decisive(inputs=candidate, undecided=narrow, output_shapes=shapes)
            best_step = step
        if not narrow or not gaps.requires_grad or step - best_step > PATIENCE:
            break
        gradients = torch.autograd.grad(loss, variables, materialize_grads=True)
        slope = math.hypot(*(float(gradient.norm()) for gradient in gradients))
        if not 0 < slope < math.inf:
            break
        damping = damping / 2 if loss.item() > last_loss else min(1.0, 1.2 * damping)
        last_loss = loss.item()
        rate = damping * min(2 * last_loss / slope, longest_step) / slope
        with torch.no_grad():
            for x, velocity, gradient in zip(leaves, velocities, gradients, strict=True):
                x -= velocity.mul_(MOMENTUM).add_(gradient, alpha=rate)
    assert best is not None
    return best
