"""Checkpoints as the hosts write them."""

import copy
import sys
from types import ModuleType

import torch
from torch import nn


def save_as_host(model, path, wrap=lambda model: {"model": model, "ema": None}):
    """Pickles whole modules under the class paths of a host that is not installed."""
    model = copy.deepcopy(model)
    host = ModuleType("absent_host")
    for module in model.modules():
        if not type(module).__module__.startswith("torch."):
            name = type(module).__name__
            vars(host).setdefault(name, type(name, (nn.Module,), {"__module__": host.__name__}))
            module.__class__ = vars(host)[name]
    sys.modules[host.__name__] = host
    try:
        torch.save(wrap(model), path)
    finally:
        del sys.modules[host.__name__]
    return path
