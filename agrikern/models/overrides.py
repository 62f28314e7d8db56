"""A YAML's `overrides`: settings of single modules that its rows do not express.

They live in the YAML so that they last through saving, resuming and a change of classes.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from agrikern import layers
from agrikern.models.grammar import ACTIVATIONS, parse_value

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)
ACTIVATION_SLOTS = ("act", "act1")  # the children that a block calls, whatever they are


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_count(value: Any) -> bool:
    return type(value) is int and 1 <= value <= 100


# Each setting that can change without a change of weights: its owners, and its valid values.
SETTABLE: dict[str, tuple[tuple[type, ...], Callable[[Any], bool]]] = {
    "add": ((layers.Bottleneck, layers.BottleneckTransformer), lambda x: type(x) is bool),
    "drop_path": ((layers.HorBlock,), lambda x: _is_number(x) and 0 <= x < 1),
    "e_lambda": ((layers.SimAM,), _is_number),
    "eps": (NORMS, _is_number),
    "epsilon": ((layers.BiFPN_Add2, layers.BiFPN_Concat2), _is_number),
    "heads": ((layers.MHSA,), _is_count),
    "momentum": ((nn.BatchNorm1d, nn.BatchNorm2d), lambda x: x is None or _is_number(x)),
    "recurrence": ((layers.CrissCrossAttention,), _is_count),
    "scale": ((layers.GnConv,), _is_number),
}


def is_settable(module: nn.Module, name: str) -> bool:
    if name in ACTIVATION_SLOTS:
        return type(getattr(module, name, None)) in ACTIVATIONS.values()
    return name in SETTABLE and isinstance(module, SETTABLE[name][0])


def apply_overrides(model: nn.Module, overrides: Any) -> None:
    """`overrides` is such as {"model.0.act": "nn.ReLU()", "model.2.m.0.add": False}."""
    if not isinstance(overrides, dict):
        raise ValueError("overrides must map paths such as model.0.bn.eps to values")
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, given in overrides.items():
        owner, _, name = str(path).rpartition(".")
        if owner not in modules or not is_settable(modules[owner], name):
            raise ValueError(f"{path} is no setting that can be overridden")
        value = parse_value(given, {})
        is_valid = (
            isinstance(value, nn.Module) if name in ACTIVATION_SLOTS else SETTABLE[name][1](value)
        )
        if not is_valid:
            raise ValueError(f"{path} cannot be {given!r}")
        setattr(modules[owner], name, value)
