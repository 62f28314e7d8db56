"""A program as text, one node a line."""

import re
from dataclasses import MISSING, fields
from typing import Any

from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.conv.arguments import Filter, Source
from agrikern.ops.norm import Norm
from agrikern.program.ir import Program, Value
from agrikern.program.nodes import Call, InFloat32, Opaque
from agrikern.program.traced import Template, Traced

UNSHOWN = ("add", "returns_recipe", "owns_gradient", "has_constant_scales", "can_replay")


class _Printer:
    def __init__(self) -> None:
        self.numbers: dict[Value, int] = {}

    def text(self, x: Any) -> str:
        if isinstance(x, Value):
            return x.name or f"%{self.numbers.setdefault(x, len(self.numbers))}"
        if isinstance(x, Tensor):
            return f"constant{list(x.shape)}"
        if isinstance(x, Source):
            text = f"upsample({self.text(x.tensor)})" if x.upsample else self.text(x.tensor)
            return text if x.scale is None else f"{self.text(x.scale)} * {text}"
        if isinstance(x, Filter):
            return self.text(x.weight)
        if isinstance(x, Activation):
            return x.kind
        if isinstance(x, Norm):
            return "batch" if x.uses_batch_statistics else "running"
        if hasattr(type(x), "_fields"):
            return f"({', '.join(self.settings(x._asdict(), x._field_defaults))})"
        if isinstance(x, list | tuple):
            return f"[{', '.join(map(self.text, x))}]"
        return getattr(x, "__name__", None) or repr(x)

    def settings(self, values: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
        """Those that differ from their defaults."""
        texts = {name: self.text(value) for name, value in values.items() if name not in UNSHOWN}
        return [
            f"{name}={text}"
            for name, text in texts.items()
            if name not in defaults or text != self.text(defaults[name])
        ]

    def call(self, template: Template, operands: tuple[Any, ...]) -> str:
        args, kwargs = template.fill(operands)
        return f"{template.name}({', '.join([*map(self.text, args), *self.settings(kwargs, {})])})"

    def op(self, op: Any) -> str:
        if isinstance(op, InFloat32):
            return f"{self.op(op.op)} in float32"
        if isinstance(op, Traced):
            return f"torch {self.call(op.template, op.arguments)}"
        if isinstance(op, Opaque) and isinstance(op.function, Template):
            return f"opaque {self.call(op.function, op.arguments)}"
        if isinstance(op, Call | Opaque):
            arguments = [
                *map(self.text, op.arguments),
                *self.settings(getattr(op, "options", {}), {}),
            ]
            kind = "opaque" if isinstance(op, Opaque) else "torch"
            return f"{kind} {self.text(op.function)}({', '.join(arguments)})"
        values = {field.name: getattr(op, field.name) for field in fields(op)}
        defaults = {
            field.name: field.default for field in fields(op) if field.default is not MISSING
        }
        name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", type(op).__name__).lower()
        return f"{name}({', '.join(self.settings(values, defaults))})"


def as_text(program: Program) -> str:
    printer = _Printer()
    lines = [f"input {', '.join(map(printer.text, program.inputs))}"]
    for node in program.nodes:
        call = printer.op(node.op)
        outputs = ", ".join(map(printer.text, node.outputs))
        lines.append(f"{outputs} = {call}" if outputs else call)
    return "\n".join([*lines, f"return {printer.text(program.result)}"])
