"""Runs a forward on a copy, line by line, to learn what it reads and whether it writes.

Each line's bytecode is read before the line runs. So a forward that would print, draw a random
number or count its calls is stopped before it does.
"""

import dis
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from agrikern.program.guard import ABSENT, is_same
from agrikern.program.ir import Refusal
from agrikern.recognize.modules import STORES, unwrapped
from agrikern.recognize.purity import is_library
from agrikern.recognize.reads import Reads, State

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_STRING_BUILDERS = ("FORMAT", "BUILD_STRING", "BINARY_")
# Through these a forward reaches attributes without naming them.
_LISTINGS = {
    *STORES,
    *("children", "modules", "parameters", "buffers", "state_dict", "attrgetter", "methodcaller"),
    *("named_children", "named_modules", "named_parameters", "named_buffers"),
    *("get_submodule", "get_parameter", "get_buffer"),
}
_UNWATCHABLE = {
    *("__dict__", "__globals__", "__setattr__", "register_hook", "retain_grad"),
    *("grad", "grad_fn", "requires_grad", "requires_grad_", "data_ptr"),
}
_PLUMBING = ("torch.nn.modules.module", "torch.nn.modules.container")
_CONTEXTS = ("torch.amp.autocast_mode", "torch.autograd.grad_mode")


class _Line(NamedTuple):
    names: frozenset[str]
    asked: frozenset[str]
    chains: frozenset[tuple[str, ...]]
    any_name: bool
    refusal: str | None


def _chain(following: list[dis.Instruction]) -> tuple[str, ...]:
    """A global, and the attributes that are read from it in a row."""
    names = [following[0].argval]
    for instruction in following[1:]:
        if instruction.opname not in _ATTRIBUTE_LOADS:
            break
        names.append(instruction.argval)
    return tuple(names)


def _has_literal_name(following: list[dis.Instruction]) -> bool:
    """For the instructions of one line from `getattr` on: whether its name is written out."""
    operands = [x for x in following[1:] if x.opname not in (*_ATTRIBUTE_LOADS, "PUSH_NULL")]
    is_built = any(x.opname.startswith(_STRING_BUILDERS) or x.argval == "format" for x in following)
    is_literal = len(operands) > 1 and operands[1].opname == "LOAD_CONST"
    return is_literal and isinstance(operands[1].argval, str) and not is_built


@functools.lru_cache(maxsize=4096)
def _read_line(code: CodeType, number: int) -> _Line:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    own = [i for i, x in enumerate(instructions) if x.positions and x.positions.lineno == number]
    names: set[str] = set()
    asked: set[str] = set()
    chains = set()
    any_name = False
    refusal = None
    for i in own:
        opname = instructions[i].opname
        name = instructions[i].argval
        if opname in _ATTRIBUTE_LOADS:
            names.add(name)
        elif opname in ("STORE_ATTR", "DELETE_ATTR"):
            asked.add(name)
        elif opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            chains.add(_chain(instructions[i:]))
            any_name |= name in ("attrgetter", "methodcaller")
            if name in ("getattr", "hasattr"):
                any_name |= not _has_literal_name([instructions[j] for j in own if j >= i])
                asked.update(
                    x
                    for j in own
                    if isinstance(x := instructions[j].argval, str)
                    and instructions[j].opname == "LOAD_CONST"
                )
        elif opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or (
            opname in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars
        ):
            refusal = f"its forward changes `{name}`"
        elif opname in ("BEFORE_WITH", "LOAD_SPECIAL"):
            refusal = "its forward enters a context"
        elif opname == "IMPORT_NAME":
            refusal = f"its forward imports {name}"
    if unwatchable := (names | asked) & _UNWATCHABLE:
        refusal = f"its forward uses `{min(unwatchable)}`"
    any_name |= not _LISTINGS.isdisjoint(names)
    return _Line(frozenset(names | asked), frozenset(asked), frozenset(chains), any_name, refusal)


class _Journal:
    """Takes a guard's place during a run, to find and undo what the forward changed."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, Any], tuple[Any, Any, Any, Any]] = {}
        self._containers: dict[int, tuple[Any, Any, str]] = {}
        self._contents: list[tuple[Callable[[], Any], Any]] = []

    def entry(self, mapping: Mapping[Any, Any], key: Any, source: object = None) -> Any:
        value = mapping.get(key, ABSENT)
        self._entries.setdefault((id(source or mapping), key), (mapping, key, value, source))
        return value

    def slot(self, mapping: Mapping[str, Any], key: str) -> None:
        self.entry(mapping, key)

    def field(self, owner: object, name: str) -> Any:
        try:
            return getattr(owner, name)
        except ValueError:  # an empty cell
            return ABSENT

    def members(self, container: Any, label: str) -> None:
        if isinstance(container, list | dict | set):
            plain = dict if isinstance(container, dict) else list
            self._containers.setdefault(id(container), (container, plain(container), label))

    def content(self, read: Callable[[], Any]) -> Any:
        self._contents.append((read, read()))
        return self._contents[-1][1]

    def undo(self) -> list[str]:
        """Gives the names of what had changed."""
        changed = [] if all(read() == value for read, value in self._contents) else ["an array"]
        for mapping, key, value, source in self._entries.values():
            if not is_same(mapping.get(key, ABSENT), value):
                changed.append(key)
                if source is not None:
                    delattr(source, key) if value is ABSENT else setattr(source, key, value)
                elif isinstance(mapping, dict):
                    mapping.pop(key) if value is ABSENT else mapping.update({key: value})
        for container, before, label in self._containers.values():
            if isinstance(before, dict):
                keys = [
                    key
                    for key in {**before, **container}
                    if not is_same(container.get(key, ABSENT), before.get(key, ABSENT))
                ]
                names = [label or key for key in keys]
            else:
                names = [] if is_same(tuple(container), tuple(before)) else [label]
            if names:
                changed += names
                container.clear()
                container.extend(before) if isinstance(container, list) else container.update(
                    before
                )
        return changed


class _Observer:
    def __init__(self, twin: nn.Module, method: Any, reads: Reads) -> None:
        self.twin = twin
        self.method = unwrapped(method)
        self.reads = reads
        self.journal: Any = _Journal()
        self.refusal: Refusal | None = None  # in case the forward catches it
        self.nested: set[CodeType] = set()  # defined by the code that ran
        self.called_back: set[CodeType] = set()
        self._lines: set[tuple[CodeType, int]] = set()
        for module in twin.modules():
            for store in (vars(module), *(vars(module)[name] for name in STORES)):
                self.journal.members(store, "")

    def walk(self) -> State:
        with torch._C.DisableTorchFunction():  # the forward's modes must not see our reads
            return State(self.twin, self.method, self.reads, self.journal)

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal
        raise refusal

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        caller = frame.f_back
        module = frame.f_globals.get("__name__", "")
        if is_library(module):
            self.reads.stock_code |= module.startswith("torch.") and (
                module not in _PLUMBING and isinstance(frame.f_locals.get("self"), nn.Module)
            )
            if (
                module in _CONTEXTS
                and code.co_name == "__enter__"
                and not _is_in_a_reference(frame)
            ):
                self.refuse(Refusal("its forward enters a context"))
            return None
        # Anything else that a library calls, such as an import, is the library's business.
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if not (
            (caller and (caller.f_trace is not None or caller.f_code.co_name == "_call_impl"))
            or code in self.nested
            or code is getattr(self.method, "__code__", None)
            or isinstance(first, nn.Module)
        ):
            return None
        self.reads.codes.add(code)
        self.reads.names.add(code.co_name)
        self.nested.update(const for const in code.co_consts if isinstance(const, CodeType))
        if code.co_name in ("__getattr__", "__getattribute__"):
            self.reads.any_name = True
        return self.on_line

    def on_line(self, frame: FrameType, event: str, detail: Any) -> Any:
        reads = self.reads
        if event == "exception" and issubclass(detail[0], AttributeError):
            reads.asked |= reads.names
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in self._lines:
            self._lines.add(place)
            line = _read_line(*place)
            if line.refusal:
                self.refuse(Refusal(line.refusal))
            before = len(reads.names), len(reads.asked), len(reads.chains), reads.any_name
            reads.names |= line.names
            reads.asked |= line.asked
            reads.any_name |= line.any_name
            for chain in sorted(line.chains):
                reads.chains[id(frame.f_globals), chain] = frame.f_globals
            is_new = before != (
                len(reads.names),
                len(reads.asked),
                len(reads.chains),
                reads.any_name,
            )
            if is_new or frame.f_code not in self.called_back:
                self.called_back.add(frame.f_code)
                try:
                    self.walk()
                except Refusal as refusal:
                    self.refuse(refusal)
        return self.on_line


def _is_in_a_reference(frame: FrameType | None) -> bool:
    """Whether the nearest caller outside PyTorch and our modes is one of `agrikern.ops`."""
    while frame and (name := frame.f_globals.get("__name__", "")).startswith(
        ("torch.", "agrikern.recognize.", "contextlib")
    ):
        frame = frame.f_back
    return frame is not None and name.startswith(("agrikern.ops.", "agrikern.runtime."))


def is_in_a_reference() -> bool:
    return _is_in_a_reference(sys._getframe(1))


@contextmanager
def observing(twin: nn.Module, method: Any, reads: Reads) -> Iterator[None]:
    """Adds to `reads` what the code in the `with` block reads. Raises Refusal if it writes."""
    observer = _Observer(twin, method, reads)
    before = sys.gettrace()
    sys.settrace(observer.on_call)
    try:
        yield
    finally:
        sys.settrace(before)
        changed = [name for name in observer.journal.undo() if name not in reads.ignored]
        if observer.refusal:
            raise observer.refusal from None
    if changed:
        raise Refusal(f"its forward changes `{changed[0]}`")
    for code in reads.codes - observer.walk().met - observer.nested:
        if set(code.co_freevars) - {"__class__"}:
            raise Refusal(f"its forward calls {code.co_name}, whose closure cannot be watched")
