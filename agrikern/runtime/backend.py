"""Which implementation runs: the user's choice, and the contexts that need plain PyTorch."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor, nn

from agrikern.runtime import internals

BACKENDS = ("auto", "reference", "cpu", "gpu")
KERNEL_DTYPES = {
    "cpu": (torch.float32, torch.bfloat16),  # in the order of DType in map.h
    "gpu": (torch.float32, torch.float16, torch.bfloat16),
}
T = TypeVar("T")


class KernelError(RuntimeError):
    """A kernel is missing or failed its check, and strict mode forbids falling back."""


class KernelWarning(RuntimeWarning):
    """A kernel is missing or failed its check, so plain PyTorch runs in its place."""


def _checked(name: str, where: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{where} must be one of {', '.join(BACKENDS)}, got {name!r}")
    return name


_DEFAULT = _checked(os.environ.get("AGRIKERN_BACKEND") or "auto", "AGRIKERN_BACKEND")
_backend = ContextVar("backend", default=_DEFAULT)
_strict = ContextVar("strict", default=os.environ.get("AGRIKERN_STRICT") == "1")
_warned: set[str] = set()

# Triton's interpreter runs the GPU kernels on CPU tensors.
gpu_kernels_take_cpu_tensors = os.environ.get("TRITON_INTERPRET") == "1"


@contextmanager
def set_within(variable: ContextVar[T], value: T) -> Iterator[T]:
    """Sets a context variable for the length of a `with` block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def use_backend(name: str) -> AbstractContextManager[str]:
    """Chooses the implementation for this thread, within a `with` block.

    "auto" follows each tensor's device. "reference" runs plain PyTorch. "cpu" and "gpu" allow
    only the kernels of that device.
    """
    return set_within(_backend, _checked(name, "backend"))


def current_backend() -> str:
    return _backend.get()


def backend_for(tensor: Tensor) -> str:
    """Whose kernels may run on this tensor: "cpu", "gpu" or "reference"."""
    return _backend_for(tensor.is_cpu, tensor.is_cuda)


def _backend_for(is_cpu: bool, is_cuda: bool) -> str:
    backend = _backend.get()
    if is_cpu:
        if backend == "gpu":
            return "gpu" if gpu_kernels_take_cpu_tensors else "reference"
        return "reference" if backend == "reference" else "cpu"
    on_nvidia = is_cuda and torch.version.hip is None
    return "gpu" if on_nvidia and backend in ("auto", "gpu") else "reference"


def strict() -> AbstractContextManager[bool]:
    """Within a `with` block, a missing or failed kernel raises KernelError."""
    return set_within(_strict, True)


def report_failure(message: str, instead: str = "Plain PyTorch runs instead") -> None:
    """Raises in strict mode, and otherwise warns once."""
    if _strict.get():
        raise KernelError(message)
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"{message}. {instead}.", KernelWarning, stacklevel=2)


def is_tracing() -> bool:
    """True where ops are being recorded or transformed, which would miss a raw-pointer kernel."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or internals.is_transforming()


def compiles_kernels(x: Tensor) -> bool:
    """True while `torch.compile` traces a graph in which our kernels may run on this tensor."""
    return torch.compiler.is_dynamo_compiling() and _compiles_kernels(x.device.type, x.dtype)


# Traced, `is_exporting` is true under `torch.compile` too in torch 2.10, and a ContextVar breaks
# the graph.
@internals.constant_while_compiling
def _compiles_kernels(device: str, dtype: torch.dtype) -> bool:
    if torch.compiler.is_exporting() or internals.is_transforming():
        return False
    backend = _backend_for(is_cpu=device == "cpu", is_cuda=device == "cuda")
    return internals.can_run_above_autograd and dtype in KERNEL_DTYPES.get(backend, ())


def is_plain(value: object) -> bool:
    """True for a tensor whose memory holds exactly its values: no subclass, proxy or lazy view."""
    return (
        (type(value) is Tensor or type(value) is nn.Parameter)
        and value.layout is torch.strided
        and not value.is_nested
        and not value.is_neg()
    )


def needs_reference(*values: object) -> bool:
    """True while tracing, or if one of an op's arguments overrides PyTorch's functions."""
    if is_tracing():
        return True
    for value in values:
        if value is not None and not is_plain(value) and hasattr(value, "__torch_function__"):
            return True
    return False


def needs_graph(*values: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


@internals.constant_while_compiling  # torch 2.11 cannot trace the question
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give a conv or matmul of this tensor, if it applies."""
    if not internals.may_autocast() or tensor.dtype is torch.float64:
        return None
    device = tensor.device.type
    enabled = _has_autocast(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """For matmuls on this tensor's device that must keep their operands' precision."""
    active = internals.may_autocast() and _has_autocast(tensor.device.type)
    return torch.autocast(tensor.device.type, enabled=False) if active else nullcontext()
