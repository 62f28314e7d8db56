"""Records how a block wires its children, by running its forward on tokens.

Children are not entered. A token answers no question about its shape or values, so a forward that
can be traced has no branch on either, and the record is exactly what it computes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from agrikern.program.ir import Refusal, leaves
from agrikern.recognize.copies import stand_in
from agrikern.recognize.modules import Method, is_sealed, joined
from agrikern.recognize.observer import observing
from agrikern.recognize.reads import Reads


class Event(NamedTuple):
    """`op` is call, cat, add, add_, copy or split. Tokens are numbered from the inputs on."""

    op: str
    inputs: Any  # a token, or lists and tuples of them
    outputs: tuple[int, ...]
    detail: Any = None  # the child's path, or the sizes of a split


@dataclass
class Trace:
    input_count: int
    events: list[Event] = field(default_factory=list)
    result: Any = None

    def reads_of(self, token: int) -> int:
        return list(leaves([[event.inputs for event in self.events], self.result])).count(token)


class _Recorder(TorchFunctionMode):
    def __init__(self, input_count: int) -> None:
        super().__init__()
        self.trace = Trace(input_count)
        self.tokens: list[Tensor] = []  # held, so that no id is used twice
        self.numbers: dict[int, int] = {}
        self.inputs = [self.token() for _ in range(input_count)]

    def token(self) -> Tensor:
        with torch._C.DisableTorchFunction():
            token = torch.empty(0, device="cpu")
        self.numbers[id(token)] = len(self.tokens)
        self.tokens.append(token)
        return token

    def number(self, value: Any) -> Any:
        if id(value) in self.numbers:
            return self.numbers[id(value)]
        if type(value) in (list, tuple):
            return type(value)(map(self.number, value))
        raise Refusal(f"its forward uses a {type(value).__name__} of its own")

    def record(self, op: str, inputs: Any, detail: Any = None, count: int = 1) -> list[Tensor]:
        numbers = self.number(inputs)
        outputs = [self.token() for _ in range(count)]
        self.trace.events.append(Event(op, numbers, tuple(self.number(outputs)), detail))
        return outputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = _HANDLERS.get(func)
        try:
            result = handler(self, *args, **(kwargs or {})) if handler else None
        except TypeError:  # an option that we do not know
            result = None
        if result is None:
            name = (resolve_name(func) or func.__name__).removesuffix(".__get__")
            raise Refusal(f"its forward uses {name}")
        return result

    def cat(self, tensors: Any, dim: int = 0, axis: int | None = None) -> Tensor | None:
        return (
            self.record("cat", list(tensors))[0] if (dim if axis is None else axis) == 1 else None
        )

    def chunk(self, input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...] | None:
        return (
            tuple(self.record("split", input, chunks, count=chunks))
            if dim == 1 and chunks > 1
            else None
        )

    def split(self, tensor: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...] | None:
        if dim != 1 or not isinstance(split_size, list | tuple) or len(split_size) < 2:
            return None
        return tuple(self.record("split", tensor, tuple(map(int, split_size)), len(split_size)))

    def add(self, first: Any, second: Any) -> Tensor:
        terms = [x for x in (first, second) if not (type(x) is int and x == 0)]
        return self.record("add", terms)[0] if len(terms) == 2 else self.record("copy", terms[0])[0]

    def add_(self, first: Tensor, second: Any) -> Tensor:
        if not (type(second) is int and second == 0):
            self.record("add_", [first, second], count=0)
        return first


_HANDLERS: dict[Any, Callable[..., Any]] = {
    torch.cat: _Recorder.cat,
    torch.concat: _Recorder.cat,
    torch.chunk: _Recorder.chunk,
    Tensor.chunk: _Recorder.chunk,
    torch.split: _Recorder.split,
    Tensor.split: _Recorder.split,
    torch.add: _Recorder.add,
    Tensor.add: _Recorder.add,
    Tensor.add_: _Recorder.add_,
}


def _with_stubs(module: nn.Module, recorder: _Recorder, path: str = "") -> nn.Module:
    """A copy in which calling any descendant is only noted."""

    def note_call(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs:
            raise Refusal(f"it calls {path} with other arguments than one input")
        return recorder.record("call", args[0], path)[0]

    twin = nn.Module() if path and is_sealed(module) else stand_in(module)
    for name, child in twin._modules.items():
        if child is not None:
            twin._modules[name] = _with_stubs(child, recorder, joined(path, name))
    if path:
        twin.__dict__["forward"] = note_call
    return twin


def trace(block: nn.Module, method: Method, arity: int | None, reads: Reads) -> Trace:
    """Traces `method(block, x)`, where x is one tensor or a list of `arity`."""
    recorder = _Recorder(arity or 1)
    twin = _with_stubs(block, recorder)
    x = list(recorder.inputs) if arity else recorder.inputs[0]
    try:
        with observing(twin, method, reads), recorder:
            result = method(twin, x)
        recorder.trace.result = recorder.number(result)
        if arity and recorder.number(x) != list(range(arity)):
            raise Refusal("its forward changes its list of inputs")
    except Refusal:
        raise
    except Exception as error:  # the user's code, run on tokens
        raise Refusal(
            f"its forward could not be traced ({type(error).__name__}: {error})"
        ) from None
    return recorder.trace
