"""The nodes of the `torch.nn` modules that check their input's rank, and so cannot be traced."""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from agrikern.ops.conv import Conv
from agrikern.ops.conv.arguments import Filter, Source
from agrikern.ops.norm_act import NormAct
from agrikern.program.ir import Refusal, Value
from agrikern.program.nodes import Call
from agrikern.recognize.modules import BOOKKEEPING, Method
from agrikern.recognize.scope import Scope

GIVEN_A_LIST = "it is given a list"


def has_nodes(module: nn.Module, method: Method) -> bool:
    cls = type(module)
    is_sequential = method is nn.Sequential.forward and cls.__iter__ is nn.Sequential.__iter__  # type: ignore[attr-defined]
    return is_sequential or cls is nn.Identity or cls in _LEAVES


def emit(scope: Scope, x: Any) -> Any:
    """Raises Refusal for a module that must be called as it is."""
    module = scope.module
    if isinstance(module, nn.Sequential):
        scope.compilation.guard.members(scope.setting("_modules"), scope.path)
        for name in module._modules:
            x = scope.call(name, x)
        return x
    if type(module) is nn.Identity:
        return x
    if not isinstance(x, Value):
        raise Refusal(GIVEN_A_LIST)
    return _LEAVES[type(module)](scope, x)


def _conv(scope: Scope, x: Any) -> Value:
    if scope.setting("padding_mode") != "zeros":
        raise Refusal("no kernel takes its stride or padding")
    filter_ = Filter(scope.weight("weight"))
    return scope.add(Conv([Source(x)], filter_, scope.weight("bias"), scope.geometry()))


def _norm(scope: Scope, x: Any) -> Value:
    return scope.add(NormAct(x, scope.norm()))


def _sync_norm(scope: Scope, x: Any) -> Value:
    if not scope.setting("training") and scope.weight("running_mean") is not None:
        return _norm(scope, x)
    for name in vars(scope.module).keys() - BOOKKEEPING:
        scope.setting(name)
    return scope.add(Call(operator.call, (scope.as_value(), x), can_replay=False))


_LEAVES: dict[type, Callable[[Scope, Any], Value]] = {
    nn.Conv2d: _conv,
    nn.BatchNorm2d: _norm,
    nn.SyncBatchNorm: _sync_norm,
}
