"""Keeps a model with random weights from magnifying rounding, which would fail any kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.parity.runs import Setting
from agrikern.runtime.backend import use_backend

MAX_GROWTH = 4  # of a BN's input, over the spread that its running variance expects


def tame_growth(module: nn.Module, inputs: Sequence[Any]) -> None:
    """Raises running variances where the signal has grown, as along a stack of residuals.

    Attention's logits would otherwise reach thousands, where one rounding picks the winner.
    """
    device = next(module.parameters(), torch.empty(0)).device
    setting = Setting(device, mode="inference")
    twin = setting.module(module)

    def rescale(norm: Any, arguments: tuple[Tensor]) -> None:
        growth = (arguments[0].square().mean() / norm.running_var.mean()).sqrt()
        if MAX_GROWTH < growth < torch.inf:
            norm.running_var *= growth**2

    norms = {
        name: part
        for name, part in twin.named_modules()
        if isinstance(part, nn.BatchNorm2d) and part.running_var is not None
    }
    if not norms:
        return
    for norm in norms.values():
        norm.register_forward_pre_hook(rescale)
    with use_backend("reference"), torch.no_grad():
        twin(*setting.inputs(inputs, channels_last=False))
        for name, norm in norms.items():
            module.get_submodule(name).get_buffer("running_var").copy_(
                norm.get_buffer("running_var")
            )


def stop_dropping(module: nn.Module) -> None:
    """Dropout and stochastic depth draw other masks in each dtype, layout and device."""
    for part in module.modules():
        if type(part).__name__.lower().startswith(("drop", "stochasticdepth", "alphadrop")):
            for name in {"p", "drop_prob"} & vars(part).keys():
                setattr(part, name, 0.0)
