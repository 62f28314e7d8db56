"""The facts that a program was built on, and the quick check that they still hold.

Each check is a few loops in C over flat lists. The guard lives on its own module, and holds no
reference to that module or its `__dict__`, so a deleted model is freed at once.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from itertools import chain, repeat
from operator import attrgetter, call, is_, itemgetter
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agrikern.program.ir import Refusal
from agrikern.runtime import native

ABSENT: Any = object()
MANY_ENTRIES = 200  # repay a call of the native loop, which is three times as fast as `map`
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
    """Entries of containers that one `read(container, key, default)` reads."""

    def __init__(self, read: Callable[[Any, Any, Any], Any]) -> None:
        self.read = read
        self.containers: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.places: dict[tuple[int, Any], int] = {}

    def add(self, container: Any, key: Any, source: object = None) -> int:
        """`source` stands for a container that is made anew each time, such as a class's `vars`."""
        owner = container if source is None else source
        place = self.places.setdefault((id(owner), key), len(self.keys))
        if place == len(self.keys):
            self.values.append(self.read(container, key, ABSENT))
            self.containers.append(container)
            self.keys.append(key)
        return place

    def now(self) -> Iterator[Any]:
        return map(self.read, self.containers, self.keys, repeat(ABSENT))

    def hold(self) -> bool:
        """Whether each is the very object that it was."""
        if len(self.keys) >= MANY_ENTRIES and self.read is dict.get and native.is_loaded():
            return native.library().entries_hold(self.containers, self.keys, self.values, ABSENT)
        return all(map(is_, self.now(), self.values))


def _get(mapping: Mapping[Any, Any], key: Any, default: Any) -> Any:
    return mapping.get(key, default)


class Guard:
    def __init__(self, root: nn.Module) -> None:
        self._root_dict_id = id(vars(root))
        self._own: dict[str, Any] = {}  # entries of the root's `__dict__`
        self._dicts = _Entries(dict.get)
        self._class_dicts = _Entries(MappingProxyType.get)
        self._mappings = _Entries(_get)
        self._fields = _Entries(getattr)
        self._entries = (self._dicts, self._class_dicts, self._mappings, self._fields)
        self._slots = _Entries(dict.get)  # tensors, which may be replaced by others of their form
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
        elif type(mapping) is dict:
            self._dicts.add(mapping, key)
        elif type(mapping) is MappingProxyType:
            self._class_dicts.add(mapping, key, source)
        else:
            self._mappings.add(mapping, key)
        return value

    def field(self, owner: object, name: str) -> Any:
        """Reads an attribute that no mapping holds, such as a class or a cell's contents."""
        try:
            self._fields.add(owner, name)
        except ValueError:
            raise Refusal("its forward closes over a variable that has no value") from None
        return getattr(owner, name, ABSENT)

    def slot(self, mapping: Mapping[str, Any], key: str) -> int:
        """Watches a tensor's shape, strides, dtype and device. Gives its place in `tensors`."""
        place = self._slots.add(mapping, key)
        if place == len(self._forms):
            self._slots.values[place] = None  # a replaced tensor must be freed
            self._forms.append(_form(mapping[key]))
            self._strides.append(mapping[key].stride())
        return place

    def keep_slots(self, places: Sequence[int]) -> None:
        """Stops watching the other tensors. These take the first places, in this order."""
        slots = [(self._slots.containers[place], self._slots.keys[place]) for place in places]
        self._slots = _Entries(dict.get)
        self._forms = []
        self._strides = []
        for mapping, key in slots:
            self.slot(mapping, key)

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
        own = self._own
        are_same = all(map(is_, map(root.__dict__.get, own, repeat(ABSENT)), own.values()))
        if not (are_same and all(map(_Entries.hold, self._entries))):
            if self.changed_entries(root):
                return None
            # Equal values in new objects, such as a rate that a schedule sets on every step.
            for entries in self._entries:
                entries.values = list(entries.now())
            self._own = {key: root.__dict__.get(key, ABSENT) for key in own}
        tensors = list(self._slots.now())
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
        slots = list(zip(self._slots.containers, self._slots.keys, strict=True))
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
        facts = [(key, vars(root).get(key, ABSENT), value) for key, value in self._own.items()]
        for entries in self._entries:
            facts += zip(entries.keys, entries.now(), entries.values, strict=True)
        return [key for key, now, before in facts if not is_same(now, before)]
