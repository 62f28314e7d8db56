"""The facts that a program was built on, and the quick check that they still hold.

Each check is a few loops in C over flat lists. The guard lives on its own module, and holds no
reference to that module or its `__dict__`, so a deleted model is freed at once.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, call, is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agrikern.program.ir import Refusal

ABSENT: Any = object()
PLAIN_TENSORS = frozenset((Tensor, nn.Parameter))
SCALARS = frozenset(
    (type(None), type(...), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
)

_hooks = itemgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_form = attrgetter("shape", "dtype", "device")


def is_scalar(value: object) -> bool:
    return type(value) in SCALARS or isinstance(value, str | Enum | np.number | np.bool_)


def has_hooks(module: nn.Module) -> bool:
    return any(_hooks(vars(module)))


def is_same(first: Any, second: Any) -> bool:
    """The same object, or equal immutable values."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return is_scalar(first) and bool(first == second)


class _Entries:
    """Entries of mappings, each with a `get(key, default)` that reads it."""

    def __init__(self) -> None:
        self.getters: list[Callable[[Any, Any], Any]] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.places: dict[tuple[int, Any], int] = {}

    def add(self, source: object, getter: Callable[[Any, Any], Any], key: Any) -> int:
        place = self.places.setdefault((id(source), key), len(self.keys))
        if place == len(self.keys):
            self.values.append(getter(key, ABSENT))
            self.getters.append(getter)
            self.keys.append(key)
        return place


class Guard:
    def __init__(self, root: nn.Module) -> None:
        self._root_dict_id = id(vars(root))
        self._own: dict[str, Any] = {}  # entries of the root's `__dict__`
        self._entries = _Entries()
        self._slots = _Entries()  # tensors, which may be replaced by others of the same form
        self._slot_mappings: list[Any] = []
        self._forms: list[Any] = []
        self._strides: list[Any] = []
        self._containers: dict[int, Any] = {}
        self._views: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._members: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._contents: list[Any] = []
        self._unhooked: dict[int, dict[str, Any]] = {}
        self._hooked: dict[int, dict[str, Any]] = {}

    @property
    def slot_count(self) -> int:
        return len(self._forms)

    def entry(self, mapping: Mapping[Any, Any], key: Any, source: object = None) -> Any:
        """Reads `mapping[key]`, or ABSENT. `source` is the class whose `vars` the mapping is."""
        value = mapping.get(key, ABSENT)
        if id(mapping) == self._root_dict_id:
            self._own.setdefault(key, value)
        else:
            self._entries.add(mapping if source is None else source, mapping.get, key)
        return value

    def field(self, owner: object, name: str) -> Any:
        """Reads an attribute that no mapping holds, such as a class or a cell's contents."""
        try:
            self._entries.add(owner, partial(getattr, owner), name)
        except ValueError:
            raise Refusal("its forward closes over a variable that has no value") from None
        return getattr(owner, name, ABSENT)

    def slot(self, mapping: Mapping[str, Any], key: str) -> int:
        """Watches a tensor's shape, strides, dtype and device. Gives its place in `tensors`."""
        place = self._slots.add(mapping, mapping.get, key)
        if place == len(self._forms):
            self._slots.values[place] = None  # a replaced tensor must be freed
            self._slot_mappings.append(mapping)
            self._forms.append(_form(mapping[key]))
            self._strides.append(mapping[key].stride())
        return place

    def members(self, container: Any, label: str = "") -> None:
        """Watches which objects a list, a set or a dict holds."""
        if id(container) not in self._containers:
            self._containers[id(container)] = container
            is_dict = isinstance(container, dict)
            for view in (container.keys(), container.values()) if is_dict else (container,):
                self._views.append(view)
                self._lengths.append(len(view))
                self._members += view

    def content(self, read: Callable[[], Any]) -> Any:
        """Watches what `read` gives, by equality."""
        self._readers.append(read)
        self._contents.append(read())
        return self._contents[-1]

    def has_hooks(self, module: nn.Module) -> bool:
        """Reads whether calling a module does more than run its `forward`."""
        members = vars(module)
        is_hooked = has_hooks(module)
        (self._hooked if is_hooked else self._unhooked)[id(members)] = members
        is_compiled = self.entry(members, "_compiled_call_impl") not in (None, ABSENT)
        return is_hooked or is_compiled or type(module).__call__ is not nn.Module.__call__

    def tensors(self, root: nn.Module) -> list[Tensor] | None:
        """What the slots hold now, or None if any fact has changed."""
        entries = self._entries
        own = self._own
        found = map(call, entries.getters, entries.keys, repeat(ABSENT))
        found_own = map(root.__dict__.get, own, repeat(ABSENT))
        if not (all(map(is_, found, entries.values)) and all(map(is_, found_own, own.values()))):
            if self.changed_entries(root):
                return None
            # Equal values in new objects, such as a rate that a schedule sets on every step.
            entries.values = list(map(call, entries.getters, entries.keys, repeat(ABSENT)))
            self._own = {key: root.__dict__.get(key, ABSENT) for key in own}
        tensors = list(map(call, self._slots.getters, self._slots.keys, repeat(None)))
        holds = (
            not any(chain.from_iterable(map(_hooks, self._unhooked.values())))
            and all(map(any, map(_hooks, self._hooked.values())))
            and PLAIN_TENSORS.issuperset(map(type, tensors))
            and list(map(_form, tensors)) == self._forms
            and list(map(Tensor.stride, tensors)) == self._strides
            and list(map(len, self._views)) == self._lengths
            and all(map(is_, chain.from_iterable(self._views), self._members))
            and list(map(call, self._readers)) == self._contents
        )
        return tensors if holds else None

    @contextmanager
    def holding(self, tensors: Iterator[Tensor]) -> Iterator[None]:
        """Puts the next tensors into the slots, for the length of a `with` block."""
        slots = list(zip(self._slot_mappings, self._slots.keys, strict=True))
        before = [mapping[key] for mapping, key in slots]
        try:
            for mapping, key in slots:
                mapping[key] = next(tensors)
            yield
        finally:
            for (mapping, key), tensor in zip(slots, before, strict=True):
                mapping[key] = tensor

    def changed_entries(self, root: nn.Module) -> list[Any]:
        """The keys whose values differ now."""
        entries = self._entries
        facts = [
            *zip(entries.getters, entries.keys, entries.values, strict=True),
            *((vars(root).get, key, value) for key, value in self._own.items()),
        ]
        return [key for get, key, value in facts if not is_same(get(key, ABSENT), value)]
