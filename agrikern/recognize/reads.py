"""What a forward reads besides its tensors, and the values that those reads give for one block."""

import builtins
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from agrikern.program.guard import ABSENT, PLAIN_TENSORS, Guard, is_scalar
from agrikern.program.ir import Refusal
from agrikern.recognize.modules import BOOKKEEPING, STORES, is_sealed, is_torch_class, unwrapped
from agrikern.recognize.purity import is_library, is_pure

Key = object  # hashable, and equal for two blocks whose forward reads the same

MAX_MEMBERS = 512  # of a container or an array that the guard compares on every call
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_HEAP_TYPE = 1 << 9  # a flag of classes that Python code defines
_COLLECTIONS = (tuple, list, dict, set, frozenset, OrderedDict, defaultdict)
_PLAIN_BASES = (object, SimpleNamespace, *_COLLECTIONS)
_FIELD = type(NamedTuple("_Pair", [("first", int)]).first)  # type: ignore[attr-defined]


@dataclass(eq=False)
class Reads:
    """An upper bound: each name counts as read from every object that the forward can reach."""

    names: set[str] = field(default_factory=set)  # of attributes
    asked: set[str] = field(default_factory=set)  # those whose absence matters too
    # A global and its attributes, such as np.random.rand, with where it is looked up.
    chains: dict[tuple[int, tuple[str, ...]], dict[str, Any]] = field(default_factory=dict)
    codes: set[CodeType] = field(default_factory=set)  # that ran
    any_name: bool = False  # it computes a name, or lists a module's members
    descendants: bool = False  # it ran the block's descendants too
    stock_code: bool = False  # PyTorch's own forward ran, whose frames are not observed
    bakes_tensors: bool = False  # it was proven for the present values of unusual tensors
    ignored: set[str] = field(default_factory=set)  # a head's caches

    def is_like(self, other: "Reads") -> bool:
        return list(self.chains) == list(other.chains) and vars(self) == vars(other) | {
            "chains": self.chains
        }


class State:
    """Walks what a forward can reach, and gives each fact to the guard.

    `key` is equal for two blocks only if the forward would do the same on both. Raises Refusal
    where it meets something that cannot be watched.
    """

    def __init__(self, block: nn.Module, method: Any, reads: Reads, guard: Guard) -> None:
        self.reads = reads
        self.guard = guard
        self.met: set[CodeType] = set()  # the functions whose cells and defaults were read
        self._block = block
        self._own: set[int] | None = None
        self._seen: dict[int, int] = {}
        self._names = sorted(reads.names - reads.ignored - BOOKKEEPING)
        chains = [self._chain(space, names) for (_, names), space in reads.chains.items()]
        self.key: Key = (self.visit(method, "forward"), self.visit(block, "self"), *chains)

    def _chain(self, space: dict[str, Any], names: tuple[str, ...]) -> Key:
        value = self.guard.entry(space, names[0])
        if value is ABSENT:
            value = vars(builtins).get(names[0], ABSENT)
        length = 1
        while isinstance(value, ModuleType) and length < len(names):
            getattr(value, names[length], None)  # a package may import it only now
            value = self.guard.entry(vars(value), names[length])
            length += 1
        label = ".".join(names[:length])
        if value is ABSENT and length > 1:
            raise Refusal(f"its forward reads {label}, which cannot be watched")
        return self.visit(value, label)

    def visit(self, value: Any, label: str) -> Key:
        cls = type(value)
        if value is ABSENT or is_scalar(value) or cls in (torch.Size, torch.memory_format, _FIELD):
            return cls, value
        if cls is tuple or cls is frozenset:
            return cls, *[self.visit(member, label) for member in value]
        if cls is slice:
            return cls, self.visit((value.start, value.stop, value.step), label)
        if isinstance(value, Tensor):
            return self._loose_tensor(value, label)
        if cls is MethodType:
            return self.visit(value.__func__, label), self.visit(value.__self__, label)
        if cls in (staticmethod, classmethod):
            return cls, self.visit(value.__func__, label)
        if cls is property:
            return cls, self.visit(value.fget, label)
        if cls is partial:
            return cls, self.visit((value.func, value.args, value.keywords), label)
        value = unwrapped(value)
        if not isinstance(value, nn.Module) and (is_pure(value) or _is_stock_method(value)):
            return value
        if id(value) in self._seen:
            return "seen", self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        return self._first_visit(value, label)

    def _first_visit(self, value: Any, label: str) -> Key:
        if isinstance(value, nn.Module):
            return self._module(value, label)
        if isinstance(value, FunctionType) and not is_library(value.__module__ or ""):
            return self._function(value)
        if isinstance(value, ModuleType):
            return value, *[
                self.visit(self.guard.entry(vars(value), name), name) for name in self._names
            ]
        if isinstance(value, np.ndarray) and value.size <= MAX_MEMBERS and value.dtype != object:
            return value.dtype, value.shape, self.guard.content(value.tobytes)
        cls = value if isinstance(value, type) else type(value)
        if not _is_plain_class(cls):
            verb = "calls" if callable(value) else "reads"
            raise Refusal(f"its forward {verb} {label}, which cannot be watched")
        if value is cls:
            return cls, *[self._class_attribute(cls, name) for name in self._names]
        members = self._members(value, label) if isinstance(value, _COLLECTIONS) else ()
        return cls, members, self._attributes(value, getattr(value, "__dict__", {}))

    def _members(self, container: Any, label: str) -> Key:
        if len(container) > MAX_MEMBERS:
            raise Refusal(f"its forward reads {label}, which is too large to watch")
        self.guard.members(container, label)
        members = dict.items(container) if isinstance(container, dict) else container
        return tuple([self.visit(member, label) for member in members])

    def _function(self, function: FunctionType) -> Key:
        code = function.__code__
        if code not in self.reads.codes:
            return code
        self.met.add(code)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        defaults = [self.guard.field(function, name) for name in ("__defaults__", "__kwdefaults__")]
        contents = [
            self.visit(self.guard.field(cell, "cell_contents"), name) for name, cell in cells
        ]
        return code, id(function.__globals__), self.visit(tuple(defaults), "a default"), *contents

    def _loose_tensor(self, tensor: Tensor, label: str) -> Key:
        """One that no module holds as an attribute, or that holds no real numbers."""
        if not self.reads.bakes_tensors:
            self.guard.slot({label: tensor}, label)
            return Tensor, tensor.shape
        if not tensor.is_cpu or tensor.numel() > MAX_MEMBERS:
            raise Refusal(f"its forward reads the tensor {label}, which cannot be watched")
        return Tensor, repr(self.guard.content(tensor.tolist))

    def _class_attribute(self, cls: type, name: str) -> Key:
        """Every definition of the name, since `super()` may reach any of them."""
        found = []
        for base in cls.__mro__:
            if base.__flags__ & _HEAP_TYPE and not is_library(base.__module__):
                value = vars(base).get(name, ABSENT)
                if value is not ABSENT or name in self.reads.asked or hasattr(cls, name):
                    self.guard.entry(vars(base), name, source=base)
                # PyTorch's decorators are contexts, which the observer sees if they run.
                is_decorated = isinstance(value, FunctionType) and is_library(
                    value.__globals__["__name__"]
                )
                found.append(
                    self.visit(value, name)
                    if not is_decorated or unwrapped(value) is not value
                    else value
                )
        return tuple(found)

    def _attributes(self, owner: Any, members: Mapping[str, Any], all_names: bool = False) -> Key:
        cls = type(owner)
        stores = [members, *(members[name] for name in STORES if isinstance(owner, nn.Module))]
        names = self._names
        if all_names or self.reads.any_name:
            listed = {name for store in stores for name in store if isinstance(name, str)}
            if self.reads.any_name:
                listed.update(_class_names(cls))
            names = sorted(listed.union(names) - self.reads.ignored - BOOKKEEPING)
        facts = []
        for name in names:
            store = next((store for store in stores if name in store), None)
            if store is not None:
                facts.append((name, self._stored(store, name)))
            elif name in self.reads.asked:
                for store in stores:
                    self.guard.entry(store, name)
            if hasattr(cls, name) or name in self.reads.asked:
                self.guard.entry(members, name)  # an instance's own would hide the class's
                facts.append((name, self._class_attribute(cls, name)))
        return tuple(facts)

    def _stored(self, store: Mapping[str, Any], name: str) -> Key:
        value = store[name]
        if type(value) in PLAIN_TENSORS:
            self.guard.slot(store, name)
            if value.is_floating_point() or name == "num_batches_tracked":
                return Tensor, value.shape
            self.guard.entry(store, name)
            return self._loose_tensor(value, name)
        if isinstance(value, Tensor):
            raise Refusal(f"its {name} is a {type(value).__name__}")
        return self.visit(self.guard.entry(store, name), name)

    def _module(self, module: nn.Module, label: str) -> Key:
        cls = type(module)
        if module is not self._block:
            self._own = self._own or set(map(id, self._block.modules()))
            if id(module) not in self._own:
                raise Refusal(f"its forward reads {label}, a module that is not its own")
            self.guard.field(module, "__class__")
            if is_sealed(module):
                return cls
        members = vars(module)
        runs = self.reads.descendants
        # PyTorch's own forward may read any attribute, and its frames are not observed.
        is_stock = any(is_torch_class(base) and base is not nn.Module for base in cls.__mro__)
        children: Key = ()
        if runs or self.reads.any_name or isinstance(module, CONTAINERS):
            self.guard.members(self.guard.entry(members, "_modules"), label)
            for name in ("_parameters", "_buffers"):
                self.guard.members(members[name].keys(), label)
            children = tuple([(name, self.visit(x, name)) for name, x in module._modules.items()])
        all_names = ((runs or self.reads.stock_code) and is_stock) or isinstance(
            module, nn.ParameterList | nn.ParameterDict
        )
        tensors = [*module._parameters, *module._buffers] if runs else []
        held = [
            self._stored(members["_parameters" if n in module._parameters else "_buffers"], n)
            for n in tensors
        ]
        return (
            cls,
            children,
            tuple(tensors),
            tuple(held),
            self._attributes(module, members, all_names),
        )


def _is_stock_method(value: Any) -> bool:
    return isinstance(value, FunctionType) and str(value.__module__).startswith("torch.nn.modules.")


def _class_names(cls: type) -> list[str]:
    bases = [
        base
        for base in cls.__mro__
        if base.__flags__ & _HEAP_TYPE and not is_library(base.__module__)
    ]
    return [name for base in bases for name in vars(base) if not name.startswith("_")]


def _is_plain_class(cls: type) -> bool:
    """Whether all the state of an instance lies in its `__dict__`, or in its members."""

    def is_plain(base: type) -> bool:
        if base in _PLAIN_BASES:
            return True
        is_slotted = bool(vars(base).get("__slots__"))
        is_torchs = is_torch_class(base) and not issubclass(base, nn.Module)
        return _is_written_in_python(base) and not is_slotted and not is_torchs

    return all(map(is_plain, cls.__mro__))


def _is_written_in_python(cls: type) -> bool:
    """A class from C has methods, or a way to make instances, that only C can give it."""
    from_c = (MethodDescriptorType, WrapperDescriptorType, BuiltinFunctionType)
    return not any(
        isinstance(member, from_c)
        and cls in (getattr(member, "__objclass__", None), getattr(member, "__self__", None))
        for member in vars(cls).values()
    )
