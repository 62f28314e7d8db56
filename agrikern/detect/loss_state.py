"""A snapshot of everything that a host's loss can read besides its arguments.

While the snapshot stays the same, so does the function that the loss computes. It is taken from the
code and not from a run, so it covers branches that have not been taken yet.
"""

import builtins
import dis
import functools
from enum import Enum
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

ORIGINAL = "host_call"  # the attribute under which our wrapper keeps the method that it wraps
MAX_VALUES = 2000  # a stock loss reads under 300; one that holds its model, many thousands
MAX_ELEMENTS = 1000  # of a tensor whose content is compared

IMMUTABLE = (
    *(type(None), bool, int, float, str, bytes, range),
    *(Enum, np.generic, torch.dtype, torch.device),
)
PURE_PACKAGES = ("torch", "math")
PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "isinstance", "len"),
    *("list", "map", "max", "min", "range", "reversed", "round", "sum", "super", "tuple", "zip"),
}
IMPURE_IN_TORCH = {"distributed", "load", "save"}


class NotShownEqual(Exception):
    """Says why a host's loss must run its own code."""


class Snapshot:
    """Raises NotShownEqual if the code reaches something that cannot be watched, like a clock."""

    def __init__(self, loss: object, call: FunctionType) -> None:
        self.facts: list[object] = []
        self._seen = {id(loss): 0}
        self._kept: list[object] = []  # so that no other object takes the id of one of these
        self._add(call)
        self._add(type(loss))
        self._add_members(vars(loss))

    def _add(self, value: Any) -> None:
        if len(self.facts) > MAX_VALUES:
            raise NotShownEqual("it can read more state than can be watched")
        if isinstance(value, IMMUTABLE):
            self.facts.append(value)
        elif id(value) in self._seen:
            self.facts.append(("seen", self._seen[id(value)]))
        else:
            self._seen[id(value)] = len(self.facts)
            self._kept.append(value)
            self._add_mutable(value)

    def _add_mutable(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.facts.append((id(value), _content(value)))
        elif isinstance(value, dict):
            self._add_members(value)
        elif isinstance(value, list | tuple | set | frozenset):
            self.facts.append((type(value), len(value)))
            for item in value:
                self._add(item)
        elif isinstance(value, MethodType):
            self._add(value.__func__)
            self._add(value.__self__)
        elif isinstance(value, staticmethod | classmethod):
            self._add(value.__func__)
        elif isinstance(value, property):
            self._add(value.fget)
        elif isinstance(value, FunctionType) and ORIGINAL in vars(value):
            self._add(vars(value)[ORIGINAL])
        elif isinstance(value, type | FunctionType | BuiltinFunctionType) and _is_pure(value):
            self.facts.append(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif hasattr(value, "__dict__") and not isinstance(value, ModuleType):
            self._add(type(value))
            self._add_members(vars(value))
        else:
            raise NotShownEqual(f"it uses {getattr(value, '__name__', type(value).__name__)}")

    def _add_members(self, members: dict[Any, Any]) -> None:
        self.facts.append(tuple(members))
        for member in members.values():
            self._add(member)

    def _add_class(self, cls: type) -> None:
        self.facts.append(cls)
        if cls in (object, SimpleNamespace):
            return
        self._add_members(
            {
                name: member
                for name, member in vars(cls).items()
                if not name.startswith("__") or (callable(member) and name != "__init__")
            }
        )
        for base in cls.__bases__:
            self._add(base)

    def _add_function(self, function: FunctionType) -> None:
        self.facts.append(function.__code__)
        self._add(function.__defaults__)
        self._add(function.__kwdefaults__)
        self._add_members(vars(function))
        for cell in function.__closure__ or ():
            self._add(cell.cell_contents)
        global_names, attributes = _names(function.__code__)
        for name in global_names:
            if name in function.__globals__:
                self._add_global(function.__globals__[name], attributes)
            elif name not in PURE_BUILTINS and not _is_exception(name):
                raise NotShownEqual(f"it uses {name}")

    def _add_global(self, value: Any, attributes: tuple[str, ...]) -> None:
        """Of a module, only the attributes that the function names."""
        if not isinstance(value, ModuleType):
            self._add(value)
        elif value.__name__.partition(".")[0] not in PURE_PACKAGES:
            for name in attributes:
                if name in vars(value):
                    self._add(vars(value)[name])
        elif impure := IMPURE_IN_TORCH.intersection((*attributes, *value.__name__.split("."))):
            raise NotShownEqual(f"it uses torch.{min(impure)}")


def _content(tensor: Tensor) -> object:
    """Not its version, which misses `.data` writes and counts DDP's broadcast of the anchors.

    On a GPU this waits for the stream, as the hosts have just done to copy the targets there.
    """
    if tensor.numel() > MAX_ELEMENTS:
        raise NotShownEqual("it can read more state than can be watched")
    return tensor.tolist()


def _is_pure(value: Any) -> bool:
    package, *inner = (value.__module__ or "").split(".")
    return package in PURE_PACKAGES and not IMPURE_IN_TORCH.intersection((*inner, value.__name__))


def _is_exception(name: str) -> bool:
    value = getattr(builtins, name, None)
    return isinstance(value, type) and issubclass(value, Exception)


@functools.cache
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals and the attributes that some code loads, with the functions nested in it."""
    global_names: list[str] = []
    attributes: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            raise NotShownEqual(f"it imports {instruction.argval} as it runs")
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            global_names.append(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            attributes.append(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_attributes = _names(constant)
            global_names += inner_globals
            attributes += inner_attributes
    return tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(attributes))
