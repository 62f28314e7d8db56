"""The nodes of `torch.nn`'s own modules."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.utils import _pair

from agrikern.ops.activation import Activation
from agrikern.ops.conv import Conv
from agrikern.ops.conv.arguments import Filter, Source
from agrikern.ops.max_pool import MaxPool
from agrikern.ops.norm_act import NormAct
from agrikern.ops.pyramid import PyramidPool
from agrikern.program.ir import Refusal, Value
from agrikern.program.nodes import Call, Concat, Opaque
from agrikern.recognize.modules import BOOKKEEPING
from agrikern.recognize.scope import Scope

FUSED_ACTIVATIONS = {nn.SiLU: "silu", nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu", nn.GELU: "gelu"}
# No kernel of ours runs these. Each has its function, and the settings that it passes on.
OTHER_ACTIVATIONS: dict[type, tuple[Callable[..., Any], tuple[str, ...]]] = {
    nn.Mish: (F.mish, ()),
    nn.Hardswish: (F.hardswish, ()),
    nn.Hardsigmoid: (F.hardsigmoid, ()),
    nn.ReLU6: (F.hardtanh, ("min_val", "max_val")),
    nn.ELU: (F.elu, ("alpha",)),
    nn.GELU: (F.gelu, ("approximate",)),
    nn.Sigmoid: (torch.sigmoid, ()),
    nn.Tanh: (torch.tanh, ()),
}


def emit(scope: Scope, x: Any) -> Any:
    """Raises Refusal for a module that must be called as it is."""
    cls = type(scope.module)
    if cls is nn.Sequential:
        guard = scope.compilation.guard
        guard.members(scope.setting("_modules"), scope.path)
        for name in scope.module._modules:
            x = scope.call(name, x)
        return x
    if cls is nn.Identity:
        return x
    if cls not in _LEAVES or not isinstance(x, Value):
        raise Refusal("no kernel runs it")
    return _LEAVES[cls](scope, x)


def _conv(scope: Scope, x: Any) -> Value:
    if scope.setting("padding_mode") != "zeros":
        raise Refusal("no kernel takes its stride or padding")
    filter_ = Filter(scope.weight("weight"))
    return scope.add(Conv([Source(x)], filter_, scope.weight("bias"), scope.geometry()))


def _norm(scope: Scope, x: Any) -> Value:
    return scope.add(NormAct(x, scope.norm()))


def _activation(scope: Scope, x: Any) -> Value:
    cls = type(scope.module)
    op: Any
    if cls in FUSED_ACTIVATIONS and scope.setting("approximate") in (None, "none"):
        slope = {"slope": float(scope.setting("negative_slope"))} if cls is nn.LeakyReLU else {}
        op = NormAct(x, activation=Activation(FUSED_ACTIVATIONS[cls], **slope))
    else:
        function, names = OTHER_ACTIVATIONS[cls]
        op = Call(function, (x,), {name: scope.setting(name) for name in names})
    if not scope.setting("inplace"):
        return scope.add(op)
    return scope.overwrite(
        x, op, Opaque(scope.as_value(), (x,), "it changes a tensor that other code sees")
    )


def _dropout(scope: Scope, x: Any) -> Value:
    if scope.setting("training") and scope.setting("p") != 0:
        raise Refusal("no kernel runs it")
    return x


def _in_any_layout(scope: Scope, x: Any, can_replay: bool = True) -> Value:
    """Calls a module whose result is a map of its own."""
    for name in vars(scope.module).keys() - BOOKKEEPING:
        scope.setting(name)
    return scope.add(Call(operator.call, (scope.as_value(), x), can_replay=can_replay))


def _sync_norm(scope: Scope, x: Any) -> Value:
    if not scope.setting("training") and scope.weight("running_mean") is not None:
        return _norm(scope, x)
    return _in_any_layout(scope, x, can_replay=False)


def _upsample(scope: Scope, x: Any) -> Value:
    doubles = scope.setting("size") is None and tuple(_pair(scope.setting("scale_factor"))) == (
        2,
        2,
    )
    if doubles and scope.setting("mode") == "nearest" and scope.setting("align_corners") is None:
        return scope.add(Concat([Source(x, upsample=True)]))
    return _in_any_layout(scope, x)


def _max_pool(scope: Scope, x: Any) -> Value:
    if scope.setting("return_indices"):
        raise Refusal("no kernel runs it")
    names = ("kernel_size", "stride", "padding", "dilation")
    window = [tuple(_pair(scope.setting(name))) for name in names]
    size = window[0][0]
    if not scope.setting("ceil_mode"):
        if window == [(2, 2), (2, 2), (0, 0), (1, 1)]:
            return scope.add(MaxPool(x))
        if size % 2 and window == [(size, size), (1, 1), (size // 2, size // 2), (1, 1)]:
            return scope.add(PyramidPool(x, (int(size),)))
    return _in_any_layout(scope, x)


_LEAVES: dict[type, Callable[[Scope, Any], Value]] = {
    nn.Conv2d: _conv,
    nn.BatchNorm2d: _norm,
    nn.SyncBatchNorm: _sync_norm,
    nn.Upsample: _upsample,
    nn.MaxPool2d: _max_pool,
    nn.AvgPool2d: _in_any_layout,
    **dict.fromkeys((nn.Dropout, nn.Dropout2d), _dropout),
    **dict.fromkeys((*FUSED_ACTIVATIONS, *OTHER_ACTIVATIONS), _activation),
}
