"""An Operation as the lists and the string that a `torch.library` op can be given, and back.

The string names each part in prefix order, as in "module:Source/3 tensor True None". It is whole in
itself, so a graph that a compiler cached means the same in another process.
"""

import functools
import pkgutil
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor, nn

from agrikern.ops.norm import Norm
from agrikern.ops.operation import Operation
from agrikern.runtime.internals import constant_while_compiling

CONSTANTS = {"None": None, "True": True, "False": False}
TRACKED = ("running_mean", "running_var", "num_batches_tracked")  # by a Norm in training


class Flat:
    """Dynamo traces this, and so guards every setting."""

    def __init__(self, operation: Operation) -> None:
        self.tensors: list[Tensor] = []
        self.statistics: list[Tensor] = []  # the tensors that the call updates
        self.numbers: list[float] = []  # apart from the words, since they may be symbolic
        self.words: list[str] = []
        self.is_whole = True  # False if it holds a tensor subclass, or an object with no name
        self._add(operation)

    def _add(self, part: Any, is_tracked: bool = False) -> None:
        cls = type(part)
        if cls is Tensor or cls is nn.Parameter:
            (self.statistics if is_tracked else self.tensors).append(part)
            self.words.append("statistic" if is_tracked else "tensor")
        elif part is None or cls is bool:
            self.words.append("None" if part is None else "True" if part else "False")
        elif cls is int or cls is float:
            self.numbers.append(part)
            self.words.append("number")
        elif cls is str:
            self.words.append("'" + part)
        elif cls is list or cls is tuple:
            self.words.append(f"tuple/{len(part)}")
            for member in part:
                self._add(member)
        elif isinstance(part, (tuple, Operation)):
            names = cls.__match_args__  # the fields of a NamedTuple or a dataclass
            self._add_name(cls, f"/{len(names)}")
            tracks = isinstance(part, Norm) and part.training
            for name in names:
                self._add(getattr(part, name), tracks and name in TRACKED)
        elif callable(part):
            self._add_name(part, "")
        else:
            self.is_whole = False

    def _add_name(self, value: Any, suffix: str) -> None:
        name = _name_of(value)
        self.words.append(name + suffix)
        if not name:
            self.is_whole = False


@constant_while_compiling
def _name_of(value: Any) -> str:
    """Of a class or a function. It is empty for one that cannot be found by it."""
    try:
        name = f"{value.__module__}:{value.__qualname__}"
        return name if _named(name) is value else ""
    except (AttributeError, ImportError, ValueError):
        return ""


_named = functools.cache(pkgutil.resolve_name)


def unflatten(
    form: str, tensors: Sequence[Tensor], statistics: Sequence[Tensor], numbers: Sequence[float]
) -> Operation:
    """Without `statistics`, its norms compute the same and track nothing."""
    leaves = {
        "tensor": iter(tensors),
        "statistic": iter(statistics) if statistics else repeat(None),
        "number": iter(numbers),
    }
    return _read(iter(form.split(" ")), leaves)


def _read(words: Iterator[str], leaves: dict[str, Iterator[Any]]) -> Any:
    word = next(words)
    if word in leaves:
        return next(leaves[word])
    if word in CONSTANTS:
        return CONSTANTS[word]
    if word.startswith("'"):
        return word[1:]
    name, _, count = word.partition("/")
    if not count:
        return _named(name)
    members = [_read(words, leaves) for _ in range(int(count))]
    return tuple(members) if name == "tuple" else _named(name)(*members)
