"""Nodes for the PyTorch functions that a user's forward calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from agrikern.ops.operation import Run
from agrikern.program.ir import Value
from agrikern.program.nodes import PyTorchNode


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Through the containers that PyTorch's functions take."""
    cls = type(tree)
    if cls is tuple or cls is list:
        return cls([map_leaves(change, branch) for branch in tree])
    if cls is dict:
        return {key: map_leaves(change, branch) for key, branch in tree.items()}
    if cls is slice:
        return slice(*map_leaves(change, (tree.start, tree.stop, tree.step)))
    return change(tree)


class Slot(NamedTuple):
    """Stands for an operand among a function's arguments."""

    position: int


class Template:
    """A function with all its arguments but the operands."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs

    @classmethod
    def of(
        cls, function: Callable[..., Any], args: Any, kwargs: Any, is_operand: Callable[[Any], bool]
    ) -> "tuple[Template, tuple[Any, ...]]":
        """The template, and the operands that were taken out."""
        operands = []

        def take(leaf: Any) -> Any:
            if not is_operand(leaf):
                return leaf
            operands.append(leaf)
            return Slot(len(operands) - 1)

        return cls(function, *map_leaves(take, (args, kwargs))), tuple(operands)

    @property
    def name(self) -> str:
        return self.function.__name__

    def fill(self, operands: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        def put(leaf: Any) -> Any:
            return operands[leaf.position] if type(leaf) is Slot else leaf

        return map_leaves(put, self.args), map_leaves(put, self.kwargs)

    def __call__(self, *operands: Any) -> Any:
        args, kwargs = self.fill(operands)
        return self.function(*args, **kwargs)

    def fastest(self, count: int) -> Run:
        """The same call. Most have their `count` operands first, and need no filling."""
        if self.args[:count] != tuple(map(Slot, range(count))):
            return self
        function = self.function
        constants = self.args[count:]
        kwargs = self.kwargs
        if not constants and not kwargs:
            return function
        return lambda *operands: function(*operands, *constants, **kwargs)


@dataclass
class Traced(PyTorchNode):
    """Its result is a tensor of its own. Its weights stay as the module holds them."""

    template: Template
    arguments: tuple[Any, ...]
    is_static: bool = False  # it follows from the signature, so a plan keeps its result

    @classmethod
    def of(cls, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return cls(*Template.of(function, args, kwargs, lambda leaf: type(leaf) is Value))

    @property
    def call(self) -> tuple[Any, dict[str, Any]]:
        """Its positional and its keyword arguments."""
        return self.template.fill(self.arguments)

    def operands(self) -> tuple[Any, ...]:
        return self.arguments

    def reference(self, *operands: Any) -> Any:
        return self.template(*operands)

    def plan(self) -> Run:
        if not self.is_static:
            return self.template.fastest(len(self.arguments))
        result = self.template(*self.arguments)
        return lambda *_: result


@dataclass
class View(Traced):
    """Its result may share memory with its operands. It turns opaque if other code could tell."""


@dataclass
class Query(Traced):
    """Gives a size, a dtype or a device, or computes with those."""


@dataclass
class Check(Traced):
    """Raises, or does nothing."""
