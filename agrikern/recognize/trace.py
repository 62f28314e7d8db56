"""Records what a block computes, by running its forward on tokens.

Children are not entered. A forward that can be traced has no branch on a shape or a value, so the
record is exactly what it computes.
"""

import dis
import operator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from agrikern.program.guard import is_scalar
from agrikern.program.ir import Refusal, leaves
from agrikern.program.traced import Template
from agrikern.recognize import functions
from agrikern.recognize.copies import stand_in
from agrikern.recognize.functions import Function
from agrikern.recognize.modules import STORES, Method, is_sealed, joined
from agrikern.recognize.observer import observing
from agrikern.recognize.reads import Reads
from agrikern.recognize.tokens import Attribute, Token, device_of, dtype_of, shape_of

_SIZES = (shape_of, Tensor.size, Tensor.dim, Tensor.numel)
_GETTERS: dict[str, Function] = {
    "shape": shape_of,
    "ndim": Tensor.dim,
    "dtype": dtype_of,
    "device": device_of,
    "data": Tensor.detach,
}
_KNOWN = {
    *functions.FRESH,
    *functions.VIEWS,
    *functions.RANDOM,
    *functions.IN_PLACE,
    torch.nn.functional.batch_norm,
}


class Event(NamedTuple):
    """Tokens are numbered from the inputs on.

    `op` is call, cat, add, add_, copy or split in a block that only wires its children. In others
    it may also be weight, function, query or check.
    """

    op: str
    inputs: Any  # a token, or lists and tuples of them
    outputs: tuple[int, ...]
    detail: Any = None  # the path of a child or a weight, the sizes of a split, or a Template


@dataclass
class Trace:
    input_count: int
    events: list[Event] = field(default_factory=list)
    result: Any = None

    @property
    def only_wires(self) -> bool:
        return not any(isinstance(event.detail, Template) for event in self.events)

    def reads_of(self, token: int) -> int:
        return list(leaves([[event.inputs for event in self.events], self.result])).count(token)


def unpack(sequence: Any, count: int) -> tuple[Any, ...]:
    parts = tuple(sequence)
    if len(parts) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(parts)}")
    return parts


def _is_map(value: Any) -> bool:
    return type(value) is Token and not value.is_size


class _Recorder(TorchFunctionMode):
    def __init__(self, input_count: int) -> None:
        super().__init__()
        self.trace = Trace(input_count)
        self.tokens: list[Any] = []  # held, so that no id is used twice
        self.numbers: dict[int, int] = {}
        self.weights: dict[int, list[str]] = {}  # the paths of each of the block's tensors, by id
        self.refusal = ""  # in case the forward catches it
        self.inputs = [self.token() for _ in range(input_count)]

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Refusal(reason)

    def token(self) -> Token:
        with torch._C.DisableTorchFunction():
            token = torch.ones((), dtype=torch.int64, device="cpu").as_subclass(Token)
        token.recorder = self
        return self.numbered(token)

    def numbered(self, token: Any) -> Any:
        self.numbers[id(token)] = len(self.tokens)
        self.tokens.append(token)
        return token

    def number(self, value: Any) -> Any:
        if _is_map(value):
            return self.numbers[id(value)]
        if type(value) not in (list, tuple):
            self.refuse(f"its forward passes on a {type(value).__name__} of its own")
        return type(value)(map(self.number, value))

    def record(self, op: str, inputs: Any, detail: Any = None, count: int = 1) -> list[Token]:
        numbers = self.number(inputs)
        outputs = [self.token() for _ in range(count)]
        self.trace.events.append(Event(op, numbers, tuple(self.number(outputs)), detail))
        return outputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__get__":
            func = _GETTERS.get(func.__self__.__name__, func)
        if func in _SIZES and id(args[0]) in self.weights:
            return func(*args, **(kwargs or {}))  # the guard watches a weight's shape
        return self.apply(func, *args, **(kwargs or {}))

    def apply(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        handler = _WIRING.get(function)
        try:
            result = handler(self, *args, **kwargs) if handler else None
        except TypeError:  # an option that wiring does not have
            result = None
        if result is not None:
            return result

        template, operands = Template.of(function, args, kwargs, self._is_operand)
        if function in (dtype_of, device_of):
            return self._add("query", template, operands, [self.numbered(Attribute(self))])[0]
        is_arithmetic = getattr(function, "__module__", "") == "_operator"
        are_sizes = all(type(x) is Token and x.is_size for x in operands)
        if function in _SIZES or (is_arithmetic and are_sizes):
            size = self.token()
            size.is_size = True
            size.is_rank = function is Tensor.dim or (
                are_sizes and all(x.is_rank for x in operands)
            )
            return self._add("query", template, operands, [size])[0]
        if function is torch._assert:
            if are_sizes and operands and operands[0].is_rank:
                return None  # it would keep a norm out of its conv, which has its own such check
            return self._add("check", template, operands, []) and None
        if function not in _KNOWN or kwargs.get("out") is not None or kwargs.get("requires_grad"):
            name = resolve_name(function) or function.__name__
            self.refuse(f"its forward uses {name.removesuffix('.__get__')}")
        if function in functions.IN_PLACE or kwargs.get("inplace"):
            self._add("function", template, operands, [])
            return args[0]
        (result,) = self._add("function", template, operands, [self.token()])
        is_grid = function is torch.meshgrid and len(operands) > 1
        return tuple(self.unpack(result, len(operands))) if is_grid else result

    def unpack(self, token: Token, count: int) -> list[Token]:
        template, operands = Template.of(unpack, (token, count), {}, self._is_operand)
        parts = [self.token() for _ in range(count)]
        for part in parts:
            part.is_size = token.is_size
        return self._add("query" if token.is_size else "function", template, operands, parts)

    def _is_operand(self, leaf: Any) -> bool:
        if id(leaf) in self.numbers or id(leaf) in self.weights:
            return True
        if not (is_scalar(leaf) or type(leaf) in (torch.Size, torch.memory_format)):
            self.refuse(f"its forward uses a {type(leaf).__name__} that is none of its weights")
        return False

    def _add(self, op: str, template: Template, operands: Any, outputs: list[Any]) -> list[Any]:
        inputs = []
        for operand in operands:
            if id(operand) in self.weights:
                path, *others = self.weights[id(operand)]
                if others:  # which of them it read would show only once they differ
                    self.refuse(f"its {path} is also its {others[0]}")
                (operand,) = self.record("weight", [], path)
            inputs.append(self.numbers[id(operand)])
        numbers = tuple(self.numbers[id(output)] for output in outputs)
        self.trace.events.append(Event(op, inputs, numbers, template))
        return outputs

    def cat(self, tensors: Any, dim: Any = 0, axis: Any = None) -> Tensor | None:
        is_plain = type(tensors) in (list, tuple) and all(map(_is_map, tensors))
        if not (is_plain and _is_one(dim if axis is None else axis)):
            return None
        return self.record("cat", list(tensors))[0]

    def chunk(self, input: Tensor, chunks: Any, dim: Any = 0) -> tuple[Tensor, ...] | None:
        if not (_is_map(input) and _is_one(dim) and type(chunks) is int and chunks > 1):
            return None
        return tuple(self.record("split", input, chunks, count=chunks))

    def split(self, tensor: Tensor, split_size: Any, dim: Any = 0) -> tuple[Tensor, ...] | None:
        if not (_is_map(tensor) and _is_one(dim) and isinstance(split_size, list | tuple)):
            return None
        if len(split_size) < 2 or not all(map(is_scalar, split_size)):
            return None
        return tuple(self.record("split", tensor, tuple(map(int, split_size)), len(split_size)))

    def add(self, first: Any, second: Any) -> Tensor | None:
        terms = [x for x in (first, second) if not (type(x) is int and x == 0)]
        if not all(map(_is_map, terms)):
            return None
        return self.record("add", terms)[0] if len(terms) == 2 else self.record("copy", terms[0])[0]

    def add_(self, first: Tensor, second: Any) -> Tensor | None:
        if _is_map(first) and _is_map(second):
            self.record("add_", [first, second], count=0)
            return first
        return first if type(second) is int and second == 0 else None


def _is_one(dim: Any) -> bool:
    return is_scalar(dim) and dim == 1


_WIRING: dict[Function, Function] = {
    torch.cat: _Recorder.cat,
    torch.concat: _Recorder.cat,
    torch.chunk: _Recorder.chunk,
    Tensor.chunk: _Recorder.chunk,
    torch.split: _Recorder.split,
    Tensor.split: _Recorder.split,
    operator.add: _Recorder.add,
    torch.add: _Recorder.add,
    Tensor.add: _Recorder.add,
    operator.iadd: _Recorder.add_,
    Tensor.add_: _Recorder.add_,
}


def _with_stubs(module: nn.Module, recorder: _Recorder, path: str = "") -> nn.Module:
    """A copy in which calling any descendant is only noted."""

    def note_call(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs:
            recorder.refuse(f"it calls {path} with other arguments than one input")
        return recorder.record("call", args[0], path)[0]

    twin = nn.Module() if path and is_sealed(module) else stand_in(module)
    for store in (vars(twin), *(vars(twin)[name] for name in STORES[:2])):
        for name, tensor in store.items():
            if isinstance(tensor, Tensor):
                recorder.weights.setdefault(id(tensor), []).append(joined(path, name))
    for name, child in twin._modules.items():
        if child is not None:
            twin._modules[name] = _with_stubs(child, recorder, joined(path, name))
    if path:
        twin.__dict__["forward"] = note_call
    return twin


def _check_blind_spots(recorder: _Recorder, reads: Reads) -> None:
    """Questions that a token cannot refuse, and might answer wrongly."""
    if recorder.trace.only_wires:
        return
    if asked := {names[-1] for _, names in reads.chains} & {"isinstance", "is_tensor", "type"}:
        raise Refusal(f"its forward both computes with tensors and calls {min(asked)}")
    if any(type(token) is Attribute for token in recorder.tokens):
        for code in reads.codes:
            for before, test in pairwise(dis.get_instructions(code)):
                if test.opname == "IS_OP" and before.opname != "LOAD_CONST":
                    raise Refusal("its forward depends on a dtype or a device")


def trace(block: nn.Module, method: Method, arity: int | None, reads: Reads) -> Trace:
    """Traces `method(block, x)`, where x is one tensor or a list of `arity`."""
    recorder = _Recorder(arity or 1)
    twin = _with_stubs(block, recorder)
    x = list(recorder.inputs) if arity else recorder.inputs[0]
    try:
        with observing(twin, method, reads), recorder:
            result = method(x) if isinstance(method, staticmethod) else method(twin, x)
        recorder.trace.result = recorder.number(result)
        if arity and recorder.number(x) != list(range(arity)):
            raise Refusal("its forward changes its list of inputs")
    except Refusal:
        raise
    except Exception as error:  # the user's code, run on tokens
        failure = f"its forward could not be traced ({type(error).__name__}: {error})"
        raise Refusal(recorder.refusal or failure) from None
    if recorder.refusal:
        raise Refusal(recorder.refusal)
    _check_blind_spots(recorder, reads)
    return recorder.trace
