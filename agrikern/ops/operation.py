"""One call of an op, and how it is planned. Public functions and programs share this."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from agrikern.ops.layout import in_layout
from agrikern.runtime.backend import compiles_kernels, needs_reference
from agrikern.runtime.maps import is_channels_last

# Takes an operation's operands, and gives its result.
Run = Callable[..., Any]
Converter = Callable[[Tensor], Tensor] | None


class Operation:
    """A dataclass of an op's arguments. In a program, `Value`s stand where tensors will be."""

    name: ClassVar[str]  # of its op, as the log gives it
    # Whether on a GPU its kernels cost the host less than its reference does
    saves_launches: ClassVar[bool] = True
    x: Any  # its input, where it has one

    def operands(self) -> tuple[Any, ...]:
        """The arguments that change from call to call."""
        return (self.x,)

    def reference(self, *operands: Any) -> Any:
        """Plain PyTorch, with this operation's settings."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises TypeError or ValueError for arguments that no kernel may be given."""

    def plan(self) -> Run | None:
        """Chooses and binds the kernels, or gives None to leave the call to `reference`.

        The result serves all operands with the shapes, strides, dtypes, devices and
        `requires_grad` of the present ones, and keeps none of those alive. Its maps may be
        channels-last whatever it is given.
        """
        return None

    def keeps_channels_last(self) -> bool:
        """Whether PyTorch's result would be channels-last, or is no map."""
        return is_channels_last(self.x)

    def fallback_reason(self) -> str | None:
        """Why `plan` will leave this call to PyTorch, if a trace can tell. It then compiles."""
        return None

    def compiled(self) -> Any:
        """What `torch.compile` traces. `library.compilable` puts a registered op here."""
        return self.reference(*self.operands())

    def run(self) -> Any:
        """One call, as a public function makes it."""
        operands = self.operands()
        if needs_reference(*operands):
            first = [x for x in operands if isinstance(x, Tensor)][:1]
            if first and compiles_kernels(first[0]):
                return self.compiled()
            return self.reference(*operands)
        self.check()
        planned = self.plan()
        if planned is None:
            return self.reference(*operands)
        return in_layout(planned(*operands), self.keeps_channels_last())


def converting(run: Run, converters: Sequence[Converter]) -> Run:
    """`run`, after each of its first operands has been through its converter, if it has one."""
    needed = [(i, convert) for i, convert in enumerate(converters) if convert]
    if not needed:
        return run

    def converted(*operands: Any) -> Any:
        ready = list(operands)
        for i, convert in needed:
            ready[i] = convert(ready[i])
        return run(*ready)

    return converted
