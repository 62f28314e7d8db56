"""This process's table of proven configurations."""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from agrikern.layers.fusion import Binder, Refusal, Step
from agrikern.layers.fusion.flow import check_unobserved
from agrikern.layers.fusion.wrapper import FLAG
from agrikern.runtime.threads import in_fresh_thread
from agrikern.swap.copies import SCALARS
from agrikern.swap.matchers import PROBED, TRACED, loop

_SCALARS = (*SCALARS, type(None))
# A DataParallel replica has two more attributes, and its parameters as plain tensors.
_NOT_SETTINGS = {*nn.Module().__dict__, FLAG, "_is_replica", "_former_parameters"}

# A binder, or the reason for none. A probed block's key holds its descendants' settings too.
_proven: dict[Any, Binder | str] = {}


@functools.cache
def _class_settings(cls: Any) -> tuple[str, ...]:
    """Scalars on the class, such as the `export` of the hosts' heads."""
    names = set(dir(cls)) - set(dir(nn.Module)) - _NOT_SETTINGS
    return tuple(name for name in sorted(names) if type(getattr(cls, name, ())) in _SCALARS)


def _setting(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) in (list, tuple):
        return tuple(map(_setting, value))
    value = value.__func__ if isinstance(value, MethodType) else value
    return value if isinstance(value, FunctionType | BuiltinFunctionType) else type(value)


def _children(block: nn.Module) -> tuple[Any, ...]:
    return tuple(
        (
            name,
            _children(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else type(child),
        )
        for name, child in block._modules.items()
    )


def configuration(block: Any) -> tuple[Any, ...]:
    """What a forward may depend on besides tensors. A change here calls for a new proof."""
    members, cls = block.__dict__, block.__class__
    settings = [
        (name, _setting(x))
        for name, x in members.items()
        if name not in _NOT_SETTINGS and not isinstance(x, Tensor)
    ]
    defaults = [_setting(getattr(block, name)) for name in _class_settings(cls)]
    routes = [_setting(layer.f) for layer in loop.layers_of(block)]
    return (cls, _children(block), *settings, *defaults, *routes)


def _descendants(block: nn.Module) -> tuple[Any, ...]:
    children = [child for child in block._modules.values() if child is not None]
    return tuple([(configuration(child), _descendants(child)) for child in children])


def _match(block: nn.Module, method: Callable[..., Any]) -> tuple[Binder | str, bool]:
    """The binder or a reason, and whether a probe, which runs the descendants too, had a say."""
    reasons, probed = [], False
    for match in (*PROBED, *TRACED):
        try:
            if binder := match(block, method):
                return (_unobserved(binder), True) if match in PROBED else (binder, probed)
        except Refusal as refusal:
            reasons.append(str(refusal))
            probed |= match in PROBED
    return (reasons[0] if reasons else "it is no known kind of block"), probed


def _unobserved(binder: Binder) -> Binder:
    def checked(block: nn.Module) -> Step:
        check_unobserved(block)
        return binder(block)

    return checked


def bind(block: nn.Module, method: Callable[..., Any]) -> Step:
    """The step that computes `method(block, x)`. Raises Refusal unless that is proven."""
    key = (method, configuration(block))
    binder = _proven.get(key) or _proven.get((key, _descendants(block)))
    if binder is None:
        binder, probed = in_fresh_thread(lambda: _match(block, method))
        _proven[(key, _descendants(block)) if probed else key] = binder
    if isinstance(binder, str):
        raise Refusal(binder)
    return binder(block)
