"""An op's declaration, the choice between its kernels and its reference, and the log of those."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from agrikern.parity import first_use
from agrikern.parity.case import Case
from agrikern.runtime import native
from agrikern.runtime.backend import (
    KERNEL_DTYPES,
    KernelError,
    backend_for,
    current_backend,
    report_failure,
    set_within,
)
from agrikern.runtime.triton_launch import is_ampere_or_newer

GPU_DTYPES = KERNEL_DTYPES["gpu"]
FLOATING = (*GPU_DTYPES, torch.float64)


class Choice(NamedTuple):
    """What ran for one call of an op."""

    op: str
    backend: str  # "cpu", "gpu" or "reference"
    reason: str = ""  # why it was the reference
    block: Callable[[], nn.Module | None] | None = None  # a weak reference to the module it ran for

    def __str__(self) -> str:
        return f"{self.op}: {self.backend}" + (f" ({self.reason})" if self.reason else "")


_choices: ContextVar[list[Choice] | None] = ContextVar("choices", default=None)


def record_choices() -> AbstractContextManager[list[Choice]]:
    """Lists every op call of this thread within a `with` block."""
    choices: list[Choice] = []
    return set_within(_choices, choices)  # type: ignore[arg-type]


current_log = _choices.get  # the list of the innermost `record_choices`, or None


OPS: "dict[str, Op]" = {}  # every op, once agrikern.ops is imported


class Op:
    """The folder agrikern/ops/<name>/, with its cpu.py, gpu.py and cases.py.

    cpu.py and gpu.py have the same functions. Either may also define `refusal(x, *details)`, which
    returns the reason why it leaves a call to PyTorch.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._launchers: dict[str, ModuleType] = {}
        OPS[name] = self

    def launcher(self, name: str) -> ModuleType:
        """Its cpu.py or gpu.py."""
        if name not in self._launchers:
            self._launchers[name] = importlib.import_module(f"agrikern.ops.{self.name}.{name}")
        return self._launchers[name]

    @property
    def cases(self) -> list[Case]:
        """The first is small and runs every GPU kernel of the op: it is the first-use check."""
        return importlib.import_module(f"agrikern.ops.{self.name}.cases").CASES

    def kernels(self, x: Tensor, *details: object, unless: str | None = None) -> ModuleType | None:
        """The module that runs this call, or None where PyTorch does.

        `unless` is a reason for PyTorch that holds on every device.
        """
        backend = backend_for(x)
        reason = unless or self._refusal(backend, x, details)
        if (choices := _choices.get()) is not None and current_backend() != "reference":
            choices.append(Choice(self.name, "reference" if reason else backend, reason or ""))
        return None if reason else self.launcher(backend)

    def _refusal(self, backend: str, x: Tensor, details: tuple[object, ...]) -> str | None:
        if backend == "reference":
            return f"the backend has no kernels for {x.device.type} tensors"
        if x.dtype not in KERNEL_DTYPES[backend]:
            return f"no {backend.upper()} kernel for {x.dtype}"
        if x.numel() == 0:
            return "empty input"
        try:
            if backend == "cpu":
                native.library()
            elif x.dtype is torch.bfloat16 and not is_ampere_or_newer(x.device):
                return "bfloat16 needs compute capability 8.0"
            elif not first_use.passed(self, x):
                return "not yet checked on this GPU, and a graph is being captured"
        except KernelError as error:
            report_failure(str(error))
            return str(error)
        refusal = getattr(self.launcher(backend), "refusal", None)
        return refusal(x, *details) if refusal else None
