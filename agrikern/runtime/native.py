"""Loads the CPU kernels, calls them, and spells tensors as their arguments."""

import ctypes
import functools
import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.runtime.backend import (
    KERNEL_DTYPES,
    KernelError,
    backend_for,
    needs_reference,
    set_within,
)
from agrikern.runtime.maps import MapSpec, advise_huge_pages, pixel_stride

DTYPES = KERNEL_DTYPES["cpu"]
NO_MAP = (0, 0, 0, 0, 0, 0, 0)
_PLAIN = (Tensor, nn.Parameter)

_level = ContextVar("level", default=os.environ.get("AGRIKERN_ISA") or None)


@functools.cache
def _load(level: str) -> ModuleType:
    try:
        module = importlib.import_module(f"agrikern.runtime._cpu_{level}")
        parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except (ImportError, OSError, AttributeError) as error:
        raise KernelError(
            f"agrikern's CPU kernels did not load ({error}). "
            "Install a C++17 compiler (g++ or clang++), then install agrikern again"
        ) from error
    module.start(ctypes.cast(parallel_for, ctypes.c_void_p).value)
    return module


@functools.cache
def levels() -> tuple[str, ...]:
    """The levels that this CPU can run, slowest first."""
    return tuple(_load("baseline").supported_levels())


def level() -> str:
    available = levels()
    chosen = _level.get() or available[-1]
    if chosen not in available:
        raise ValueError(
            f"AGRIKERN_ISA must be one of {', '.join(available)} on this CPU, got {chosen!r}"
        )
    return chosen


def forced_level() -> str | None:
    return _level.get()


def use_level(name: str | None) -> AbstractContextManager[str | None]:
    """Forces a level for this thread, within a `with` block."""
    return set_within(_level, name)


@functools.cache
def _library(forced: str | None) -> ModuleType:
    return _load(level())


def library() -> ModuleType:
    return _library(_level.get())


class _Workspace(threading.local):
    """One buffer per calling thread, kept between calls so that its pages stay mapped."""

    buffer: torch.UntypedStorage | None = None
    address = 0
    size = 0

    def release(self) -> None:
        self.buffer = None
        self.address = 0
        self.size = 0

    def grow(self, size: int) -> None:
        self.release()  # first, so that the old and the new are never both held
        self.buffer = torch.UntypedStorage(size, device="cpu")
        self.address = self.buffer.data_ptr()
        self.size = size
        advise_huge_pages(self.address, size)


_scratch = _Workspace()  # within one kernel, for all its threads
_worker_scratch = _Workspace()  # the same, with a part for each
_arena = _Workspace()  # for the maps that pass between the kernels of a sequence


def release_scratch() -> None:
    """Frees this thread's scratch and arena. The next kernel allocates what it needs."""
    _scratch.release()
    _worker_scratch.release()
    _arena.release()


def _resources() -> tuple[int, ...]:
    """The Resources of sequence.h."""
    own = _worker_scratch
    return torch.get_num_threads(), _scratch.address, _scratch.size, own.address, own.size


def _grow_scratch(of_workers: bool, size: int) -> None:
    (_worker_scratch if of_workers else _scratch).grow(size)


def call(kernel: str, *arguments: object) -> None:
    """Runs a kernel of csrc/cpu/kernels.h. The caller keeps its tensors alive meanwhile."""
    function = getattr(_library(_level.get()), kernel)
    while shortfall := function(_resources(), *arguments):
        _grow_scratch(*shortfall)


@contextmanager
def record_calls() -> Iterator[Any]:
    """Gives a Sequence of sequence.h, which takes this thread's calls within a `with` block."""
    module = library()
    sequence = module.Sequence()
    module.record_into(sequence)
    try:
        yield sequence
    finally:
        module.record_into(None)


def run_sequence(sequence: Any, addresses: list[int], arena_bytes: int) -> None:
    """Buffer 0 of its relocations is the arena, and the others are at these addresses."""
    if _arena.size < arena_bytes:
        _arena.grow(arena_bytes)
    buffers = [_arena.address, *addresses]
    first = 0
    while shortfall := sequence.run(_resources(), first, buffers):
        first, of_workers, size = shortfall
        _grow_scratch(of_workers, size)


def is_loaded() -> bool:
    try:
        library()
    except KernelError:  # an op that asks reports it
        return False
    return True


def serves(x: Tensor) -> bool:
    """Whether a kernel that belongs to no op may read this tensor."""
    is_readable = backend_for(x) == "cpu" and x.dtype in DTYPES and not needs_reference(x)
    return is_readable and x.numel() > 0 and is_loaded()


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    """The address of a tensor whose strides the caller passes along."""
    if (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and tensor.dtype is dtype
        and (at := tensor.data_ptr())
    ):
        return at
    raise KernelError(f"a CPU kernel needs a plain {dtype} tensor with memory, got {tensor!r}")


def dense(tensor: Tensor | None, size: int, dtype: torch.dtype = torch.float32) -> int:
    """The address of `size` contiguous elements, or null for None."""
    if tensor is None:
        return 0
    if tensor.numel() != size or not tensor.is_contiguous():
        raise KernelError(
            f"a CPU kernel needs {size} contiguous elements, "
            f"got shape {tuple(tensor.shape)} with strides {tensor.stride()}"
        )
    return address(tensor, dtype)


def view(x: Tensor | None, dtype: torch.dtype = torch.float32) -> tuple[int, ...]:
    """A Map of map.h."""
    if x is None:
        return NO_MAP
    shape = x.shape
    stride = shape[1] if x.is_contiguous(memory_format=torch.channels_last) else pixel_stride(x)
    if stride is None:
        raise KernelError(f"a CPU kernel needs a channels-last map, got strides {x.stride()}")
    return (address(x, dtype), DTYPES.index(dtype), *shape, stride)


def nchw(x: Tensor | None, dtype: torch.dtype) -> tuple[int, ...]:
    """An Nchw of nchw.h."""
    if x is None:
        return NO_MAP[:-1]
    return (dense(x, x.numel(), dtype), DTYPES.index(dtype), *x.shape)


def layout(spec: MapSpec | None) -> tuple[int, ...]:
    """A Map of map.h without its address, for a map that a plan has checked."""
    return NO_MAP[1:] if spec is None else (DTYPES.index(spec.dtype), *spec.shape, spec.stride)


def fresh_view(x: Tensor) -> tuple[int, ...]:
    """The same of `new_map`'s result, which needs no checks."""
    shape = x.shape
    return (x.data_ptr(), DTYPES.index(x.dtype), *shape, shape[1])


def floats(tensor: Tensor | None) -> Any:
    """A small parameter in the form that `dense` takes. None stays None."""
    if tensor is None or (tensor.dtype is torch.float32 and tensor.is_contiguous()):
        return tensor
    return tensor.float().contiguous()


def new_floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def dense_floats(tensor: Tensor | None) -> int:
    """The address of a contiguous fp32 tensor whose shape was checked, or null for None."""
    if tensor is None:
        return 0
    return address(tensor) if tensor.is_contiguous() else dense(tensor, tensor.numel())


def spans_of(x: Tensor) -> int:
    """Into how many spans a sum over each image is split: enough for the threads, and short enough
    for fp32 sums."""
    area = x.shape[2] * x.shape[3]
    return min(max(-(-2 * torch.get_num_threads() // len(x)), area // 1024), area)
