"""What a matcher or a trace uses to add one block's nodes to a program."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.ops.conv.arguments import Geometry
from agrikern.ops.norm import Norm
from agrikern.program.builder import Builder
from agrikern.program.guard import ABSENT, PLAIN_TENSORS, Guard
from agrikern.program.ir import Refusal, Value
from agrikern.program.nodes import Call, Opaque
from agrikern.recognize.modules import STORES, joined


@dataclass
class Compilation:
    """One program in the making."""

    builder: Builder
    guard: Guard
    autocast: torch.dtype | None
    call: "Callable[[Scope, Any], Any]"  # adds the nodes for calling a scope's module
    is_on_cpu: bool = True  # as far as its convs tell
    weights: dict[str, Value] = field(default_factory=dict)  # by path
    tensors: dict[Value, Tensor] = field(default_factory=dict)  # what the weights are now
    modules: dict[Value, nn.Module] = field(default_factory=dict)  # that nodes call
    kinds: dict[str, str] = field(default_factory=dict)  # of the fused blocks, by path
    refusals: dict[str, str] = field(default_factory=dict)  # why the others are opaque


@dataclass(frozen=True)
class Scope:
    """One module of a program. Whatever is read through it is guarded."""

    compilation: Compilation
    module: nn.Module
    path: str = ""
    block: str = ""  # the path of the nearest module that is not PyTorch's own

    def at(self, path: str) -> "Scope":
        """The scope of a descendant."""
        guard = self.compilation.guard
        module = self.module
        for name in path.split(".") if path else ():
            module = guard.entry(guard.entry(vars(module), "_modules"), name)
            guard.field(module, "__class__")
        return Scope(self.compilation, module, joined(self.path, path), self.block)

    def setting(self, name: str) -> Any:
        """An attribute of the module itself, or None."""
        value = self.compilation.guard.entry(vars(self.module), name)
        return None if value is ABSENT else value

    def geometry(self) -> Geometry:
        """Of a conv."""
        options = [self.setting(name) for name in ("stride", "padding", "dilation", "groups")]
        try:
            plain: list[Any] = [torch.tensor(option).tolist() for option in options]
            return Geometry.of(*plain)
        except (TypeError, ValueError, RuntimeError):
            raise Refusal("no kernel takes its stride or padding") from None

    def weight(self, path: str) -> Any:
        """The Value of a parameter, buffer or tensor attribute. None stays None."""
        owner_path, _, name = path.rpartition(".")
        owner = self.at(owner_path)
        compilation = self.compilation
        members = vars(owner.module)
        store = next((members[key] for key in STORES[:2] if name in members[key]), members)
        store = members if name in members else store
        tensor = store.get(name)
        if tensor is None:
            return compilation.guard.entry(store, name) and None
        if type(tensor) not in PLAIN_TENSORS or tensor.layout is not torch.strided:
            compilation.guard.entry(store, name)
            raise Refusal(f"its {name} is a {type(tensor).__name__}")
        path = joined(owner.path, name)
        if path not in compilation.weights:
            value = compilation.weights[path] = Value(path, tensor.shape, is_weight=True)
            compilation.builder.weights[value] = compilation.guard.slot(store, name)
            compilation.tensors[value] = tensor
        return compilation.weights[path]

    def tensor(self, weight: Value) -> Tensor:
        """For its dtype and device, which the guard watches."""
        return self.compilation.tensors[weight]

    def conv_dtype(self, weight: Value) -> torch.dtype:
        """In which a conv with this weight runs."""
        dtype = self.tensor(weight).dtype
        return dtype if dtype is torch.float64 else self.compilation.autocast or dtype

    def norm(self, path: str = "") -> Norm:
        """Of a BatchNorm, as `Norm.of` gives it."""
        bn = self.at(path)
        training = bool(bn.setting("training"))
        eps = float(bn.setting("eps"))
        affine = Norm(bn.weight("weight"), bn.weight("bias"), eps=eps, training=training)
        if training and not bn.setting("track_running_stats"):
            return affine
        momentum = bn.setting("momentum")
        if training and momentum is None:
            raise Refusal("a cumulative average reads its count of batches on the host")
        return affine._replace(
            running_mean=bn.weight("running_mean"),
            running_var=bn.weight("running_var"),
            momentum=momentum,
            num_batches_tracked=bn.weight("num_batches_tracked") if training else None,
        )

    def as_value(self) -> Value:
        """The module itself, for a node that calls it."""
        value = Value(self.path)
        self.compilation.modules[value] = self.module
        return value

    def add(self, op: Any, shape: Any = None) -> Any:
        """Appends a node, and gives its result. `shape` is for one that follows from weights."""
        return self.compilation.builder.add(op, self.block, shape=shape)[0]

    def add_several(self, op: Any, count: int) -> tuple[Any, ...]:
        return self.compilation.builder.add(op, self.block, count)

    def torch(
        self, function: Callable[..., Any], *arguments: Any, shape: Any = None, **options: Any
    ) -> Any:
        """Appends a call of a pure function, whose result is a tensor of its own."""
        return self.add(Call(function, arguments, options), shape)

    def overwrite(self, x: Value, op: Any, in_place: Opaque) -> Value:
        return self.compilation.builder.overwrite(x, op, in_place, self.block)

    def is_shared(self, x: Value) -> bool:
        return self.compilation.builder.is_shared(x)

    def call(self, path: str | None, x: Any) -> Any:
        """Appends what calling a descendant computes. Without a path, x is passed on."""
        return x if path is None else self.compilation.call(self.at(path), x)
