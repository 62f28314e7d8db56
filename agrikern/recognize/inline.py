"""Builds one flat program from a module, with the nodes of its children in their places."""

from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from agrikern.ops.conv import Conv
from agrikern.ops.norm_act import NormAct
from agrikern.program.guard import ABSENT
from agrikern.program.ir import Node, Refusal, Segment, Value, leaves
from agrikern.program.nodes import Concat, Opaque, is_fused
from agrikern.program.passes.activations import name_activations
from agrikern.program.passes.epilogues import fuse_epilogues
from agrikern.program.traced import Traced
from agrikern.recognize import stock
from agrikern.recognize.modules import FLAG, Method, is_sealed, is_torch_class, unwrapped
from agrikern.recognize.proposal import Proven
from agrikern.recognize.scope import Scope

Recognize = Callable[..., Proven]


def forward_of(scope: Scope) -> Method:
    """The function that calling the module runs."""
    module = scope.module
    own = scope.setting("forward")
    if own is not None:
        if not isinstance(own, MethodType) or own.__self__ is not module:
            raise Refusal("its forward was replaced on the instance")
        return unwrapped(own.__func__)
    guard = scope.compilation.guard
    found = (guard.entry(vars(cls), "forward", source=cls) for cls in type(module).__mro__)
    function = next(function for function in found if function is not ABSENT)
    if isinstance(function, staticmethod):
        return function
    if not isinstance(function, FunctionType):
        raise Refusal("its forward is no plain method")
    return unwrapped(function)


class Inliner:
    def __init__(self, recognize: Recognize) -> None:
        self._recognize = recognize

    def call(self, scope: Scope, x: Any) -> Any:
        """Adds the nodes of a child, or else one opaque node that calls it."""
        compilation = scope.compilation
        module = scope.module
        is_observed = compilation.guard.has_hooks(module)
        try:
            if is_sealed(module):
                raise Refusal("it is compiled, or has a `__call__` of its own")
            if is_observed:
                raise Refusal("it has hooks")
            with compilation.builder.attempt():
                return self._inline_child(scope, x)
        except Refusal as refusal:
            compilation.refusals[scope.path] = str(refusal)
            return scope.add(Opaque(scope.as_value(), (x,), str(refusal), is_observed))

    def _inline_child(self, scope: Scope, x: Any) -> Any:
        cls = type(scope.module)
        method = forward_of(scope)
        if is_torch_class(cls):
            if method is not cls.forward or not method.__module__.startswith("torch."):
                raise Refusal("its forward was replaced")
        else:
            wanted = scope.setting(FLAG)
            if not (getattr(cls, FLAG, False) if wanted is None else wanted):
                raise Refusal("accelerate() has not switched it on")
        result, size = self.inline(scope, method, x)
        if size:
            raise Refusal("it is fused on its own, for one size of map")
        return result

    def inline(self, scope: Scope, method: Method, x: Any) -> tuple[Any, tuple[int, int] | None]:
        """Adds the nodes of `method(module, x)`. Gives the result, and any size it is tied to."""
        compilation = scope.compilation
        module = scope.module
        is_torchs = is_torch_class(type(module))
        if stock.has_nodes(module, method):
            proven = Proven(None, stock.emit)
        else:
            is_list = type(x) in (list, tuple)
            members = x if is_list else [x]
            if not members or not all(isinstance(member, Value) for member in members):
                raise Refusal("it is given nested lists")
            proven = self._recognize(module, method, len(x) if is_list else None, compilation.guard)
        if is_torchs:
            return proven.emit(scope, x), None

        first = len(compilation.builder.nodes)
        result = proven.emit(replace(scope, block=scope.path), x)
        nodes = compilation.builder.nodes[first:]
        if any(is_fused(node.op) or isinstance(node.op, Concat) for node in nodes):
            compilation.kinds[scope.path] = proven.kind or _kind_of(scope, nodes, result)
        elif all(isinstance(node.op, Opaque) for node in nodes):
            compilation.refusals[scope.path] = "none of its parts has a kernel"
        else:
            compilation.kinds[scope.path] = "inlined"
        return result, proven.size


def _kind_of(scope: Scope, nodes: list[Node], result: Any) -> str:
    blocks = {node.block for node in nodes}
    if len(blocks) == 1 and (only := blocks.pop()) != scope.path:
        return scope.compilation.kinds.get(only, "chain")
    outputs = set(leaves(scope.compilation.builder.current(result)))
    segment = Segment([node for node in nodes if node.outputs], outputs)
    fused = fuse_epilogues(name_activations(segment)).nodes
    if any(isinstance(node.op, Traced) and node.block == scope.path for node in fused):
        return "inlined"
    if len(fused) != 1 or not is_fused(fused[0].op):
        return "chain"
    return {Conv: "conv", NormAct: "norm"}.get(type(fused[0].op), "max_pool")
