"""Counts each module's own FLOPs, for `explain` to say what matters."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from agrikern.recognize.modules import is_sealed


def own_flops(model: nn.Module, example: Any) -> Counter[str]:
    """Of convs and matmuls in one call, by the name of the innermost module that ran them."""
    counter = FlopCounterMode(display=False)
    flops = Counter[str]()
    running = [""]

    def settle() -> None:
        flops[running[-1]] += counter.get_total_flops() - flops.total()

    def enter(module: nn.Module, _: Any) -> None:
        settle()
        running.append(names[module])

    def leave(*_: Any) -> None:
        settle()
        running.pop()

    names = {module: name for name, module in model.named_modules() if not is_sealed(module)}
    handles = [module.register_forward_pre_hook(enter) for module in names]
    handles += [module.register_forward_hook(leave) for module in names]
    try:
        with torch.no_grad(), counter:
            model(example)
    finally:
        for handle in handles:
            handle.remove()
    return +flops


def own_weights(model: nn.Module) -> Counter[str]:
    """A measure that needs no input: the elements of each module's filters and matrices."""
    sizes = Counter[str]()
    for name, parameter in model.named_parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.ndim > 1:
            sizes[name.rpartition(".")[0]] += parameter.numel()
    return sizes
