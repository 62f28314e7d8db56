"""This process's table of proven configurations."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from agrikern.layers.fusion import Binder, Refusal, Step
from agrikern.layers.fusion.wrapper import FLAG
from agrikern.runtime.first_use import in_fresh_thread
from agrikern.swap.matchers import MATCHERS, loop

_SCALARS = (bool, int, float, str, type(None))
_NOT_SETTINGS = {*nn.Module().__dict__, FLAG, "forward"}
_proven: dict[Any, Binder | str] = {}  # a binder, or the reason for none


@functools.cache
def _class_settings(cls: type) -> tuple[str, ...]:
    """Scalars on the class, such as the `export` of the hosts' heads."""
    names = set(dir(cls)) - set(dir(nn.Module)) - _NOT_SETTINGS
    return tuple(name for name in sorted(names) if type(getattr(cls, name, ())) in _SCALARS)


def _setting(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) in (list, tuple):
        return tuple(map(_setting, value))
    return value if isinstance(value, type(_setting)) else type(value)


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
    settings = [
        (name, _setting(x)) for name, x in block.__dict__.items() if name not in _NOT_SETTINGS
    ]
    defaults = [_setting(getattr(block, name)) for name in _class_settings(type(block))]
    routes = [_setting(layer.f) for layer in loop.layers_of(block)]
    return (type(block), _children(block), *settings, *defaults, *routes)


def _match(block: nn.Module, method: Callable[..., Any]) -> Binder | str:
    try:
        for match in MATCHERS:
            if binder := match(block, method):
                return binder
    except Refusal as refusal:
        return str(refusal)
    return "it is no known kind of block"


def bind(block: nn.Module, method: Callable[..., Any]) -> Step:
    """The step that computes `method(block, x)`. Raises Refusal unless that is proven."""
    key = (method, configuration(block))
    if (binder := _proven.get(key)) is None:
        binder = _proven[key] = in_fresh_thread(lambda: _match(block, method))
    if isinstance(binder, str):
        raise Refusal(binder)
    return binder(block)
