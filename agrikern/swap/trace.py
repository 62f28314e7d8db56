"""Records how a block wires its children, by running its forward on tokens.

Children are not entered. A token answers no question about its shape or values, so a forward that
can be traced has no branch on either, and the record is exactly what it computes.
"""

import random
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from agrikern.layers.fusion import Refusal
from agrikern.swap.copies import stand_in, stateless

Path = tuple[str, ...]  # of a child, through any ModuleList
SPLITS = {
    torch.chunk: True,
    Tensor.chunk: True,
    torch.split: False,
    Tensor.split: False,
}  # by count


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is input, inputs (a list), list, call (of the child at `path`), cat, add, split (into
    `sizes` channels, or into so many chunks), or part (number `sizes` of a split)."""

    op: str
    inputs: "tuple[Node, ...]" = ()
    path: Path = ()
    index: int = 0  # its place in the order of execution
    sizes: Any = None


@dataclass
class Trace:
    nodes: list[Node] = field(default_factory=list)
    result: Node = Node("input")

    def add(
        self, op: str, inputs: tuple[Node, ...] = (), path: Path = (), sizes: Any = None
    ) -> Node:
        self.nodes.append(Node(op, inputs, path, len(self.nodes), sizes))
        return self.nodes[-1]

    def outline(self) -> list[Any]:
        rows = [
            (node.op, node.path, node.sizes, [x.index for x in node.inputs]) for node in self.nodes
        ]
        return [*rows, self.result.index]


class _Inputs(list):
    """A list argument that only torch.cat may open, so that the trace holds for any length."""

    def _refuse(self, *_: Any) -> Any:
        raise Refusal("its forward looks into its list of inputs")

    __len__ = __iter__ = __getitem__ = __reversed__ = __add__ = _refuse


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()
        self.tokens: list[Any] = []  # held, so that no id is used twice
        self.nodes: dict[int, Node] = {}

    def token(self, node: Node) -> Any:
        with torch._C.DisableTorchFunction():
            token = torch.empty(0, device="cpu")
        self.tokens.append(_Inputs([token]) if node.op == "inputs" else token)
        self.nodes[id(self.tokens[-1])] = node
        return self.tokens[-1]

    def node(self, value: Any) -> Node:
        if id(value) in self.nodes:
            return self.nodes[id(value)]
        if type(value) in (list, tuple):
            return self.trace.add("list", tuple(map(self.node, value)))
        raise Refusal(f"its forward uses a {type(value).__name__} of its own")

    def call(self, path: Path, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            raise Refusal(f"it calls {'.'.join(path)} with other arguments than one input")
        return self.token(self.trace.add("call", (self.node(args[0]),), path))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        if func in (torch.cat, torch.concat) and len(given) == 2 and given[1] == 1 and args:
            parts = (args[0],) if isinstance(args[0], _Inputs) else args[0]
            return self.token(self.trace.add("cat", tuple(map(self.node, parts))))
        if func in SPLITS and len(given) == 3 and (kwargs or {}).get("dim", given[2]) == 1:
            sizes = next(
                iter({k: v for k, v in (kwargs or {}).items() if k != "dim"}.values()), given[1]
            )
            if SPLITS[func] == (type(sizes) is int):  # the number of parts is known
                count, sizes = (sizes, sizes) if SPLITS[func] else (len(sizes), tuple(sizes))
                split = self.trace.add("split", (self.node(args[0]),), sizes=sizes)
                return tuple(
                    self.token(self.trace.add("part", (split,), sizes=i)) for i in range(count)
                )
        if func in (torch.add, Tensor.add, Tensor.add_) and len(args) == 2 and not kwargs:
            terms = [x for x in args if not (type(x) is int and x == 0)]
            if len(terms) == 1:
                return terms[0]
            total = self.trace.add("add", tuple(map(self.node, terms)))
            if func is not Tensor.add_:
                return self.token(total)
            target = total.inputs[0]
            if target.op != "call" or sum(target in node.inputs for node in self.trace.nodes) > 1:
                raise Refusal("its forward changes a shared tensor in place")
            self.nodes[id(args[0])] = total
            return args[0]
        name = (resolve_name(func) or func.__name__).removesuffix(".__get__")
        raise Refusal(f"its forward uses {name}")


def _with_stubs(block: nn.Module, recorder: _Recorder, opened: Path, path: Path = ()) -> nn.Module:
    twin = stand_in(block)
    for name, child in twin._modules.items():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or (
            child is not None and (name,) == opened
        ):
            twin._modules[name] = _with_stubs(child, recorder, (), (*path, name))
        elif child is not None:
            stub = twin._modules[name] = stand_in(child)
            stub.__dict__["forward"] = partial(recorder.call, (*path, name))
    return twin


def _trace_once(
    block: nn.Module, method: Callable[..., Any], argument: str, opened: Path, training: bool
) -> Trace:
    recorder, dice = _Recorder(), random.getstate()
    twin = _with_stubs(block, recorder, opened)
    twin.training = training
    x = recorder.token(recorder.trace.add(argument))
    try:
        with stateless(twin), recorder:
            recorder.trace.result = recorder.node(method(twin, x))
    except Refusal:
        raise
    except Exception as error:  # the user's code, run on tokens
        raise Refusal(
            f"its forward could not be traced ({type(error).__name__}: {error})"
        ) from None
    if random.getstate() != dice:
        random.setstate(dice)
        raise Refusal("its forward draws random numbers")
    tokens = [weakref.ref(token) for token in recorder.tokens]
    del x, recorder.tokens[:]
    if any(token() is not None for token in tokens):
        raise Refusal("its forward stores a tensor")
    return recorder.trace


def trace(
    block: nn.Module, method: Callable[..., Any], argument: str = "input", opened: Path = ()
) -> Trace:
    """Traces `method(block, x)`, where x is one tensor ("input") or a list ("inputs").

    `opened` names a Sequential whose members the forward calls one by one.
    """
    traces = []
    for training, grad in ((False, False), (True, True), (False, True), (True, False)):
        with torch.set_grad_enabled(grad):
            traces.append(_trace_once(block, method, argument, opened, training))
    if any(other.outline() != traces[0].outline() for other in traces[1:]):
        raise Refusal("its wiring depends on the training or gradient mode")
    return traces[0]


def child_at(block: Any, path: Path) -> nn.Module:
    for name in path:
        block = block._modules[name]
    return block
