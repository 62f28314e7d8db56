"""Reuses a block's step for as long as everything that it was built from is the same object.

Only steps that merely point to live tensors are reused, so a write to a weight still shows at once.
"""

import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from operator import is_
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from agrikern.layers.fusion.flow import Pointing, Step

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class _Entry(NamedTuple):
    binder: object
    step: Step
    parts: list[nn.Module]
    views: list[
        Any
    ]  # live views of all that the step depends on, but for the block's own attributes
    seen: list[Any]


_entries = weakref.WeakKeyDictionary[nn.Module, _Entry]()


def _parts(block: nn.Module) -> Iterator[nn.Module]:
    """Children, through torch.nn's containers. Other blocks have entries of their own."""
    for child in block._modules.values():
        if child is not None:
            yield child
            if type(child).__module__.startswith("torch."):
                yield from _parts(child)


def _views(module: nn.Module) -> list[Any]:
    members = vars(module)
    stores = ["_parameters", "_buffers", "_modules", *HOOKS]
    return [
        *(members[name].values() for name in stores),
        *(x for x in members.values() if type(x) is list),
    ]


def _state(block: nn.Module, parts: list[nn.Module], views: list[Any]) -> list[Any]:
    # A bound method would keep the block, and so its entry, alive.
    own = [x.__func__ if type(x) is MethodType else x for x in vars(block).values()]
    return [type(block), *own, *map(type, parts), *chain.from_iterable(views)]


def current_step(block: nn.Module, binder: Callable[[Any], Step]) -> Step:
    if (entry := _entries.get(block)) and entry.binder is binder:
        state = _state(block, entry.parts, entry.views)
        if len(state) == len(entry.seen) and all(map(is_, state, entry.seen)):
            return entry.step
        _entries.pop(block, None)
    step = binder(block)
    pointing = [part for part in step.walk() if isinstance(part, Pointing)]
    if len(pointing) == len(list(step.walk())):
        for part in pointing:
            part.keep()
        parts = list(_parts(block))
        views = [view for module in (block, *parts) for view in _views(module)]
        views += [vars(part).values() for part in parts]
        views += [vars(cls).values() for cls in type(block).__mro__ if cls not in nn.Module.__mro__]
        _entries[block] = _Entry(binder, step, parts, views, _state(block, parts, views))
    return step
