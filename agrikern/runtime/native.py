"""Loads the CPU kernels, calls them, and spells tensors as their arguments."""

import ctypes
import functools
import importlib
import os
import threading
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.runtime.backend import KERNEL_DTYPES, KernelError, setting
from agrikern.runtime.maps import MapSpec, pixel_stride, with_huge_pages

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
    return setting(_level, name)


@functools.cache
def _library(forced: str | None) -> ModuleType:
    return _load(level())


def library() -> ModuleType:
    return _library(_level.get())


class _Scratch(threading.local):
    """One buffer per calling thread, kept between calls so that its pages stay mapped."""

    buffer: Tensor | None = None
    address = 0
    size = 0


_scratch = _Scratch()


def release_scratch() -> None:
    """Frees this thread's scratch. The next kernel allocates what it needs."""
    _scratch.buffer, _scratch.address, _scratch.size = None, 0, 0


def call(kernel: str, *arguments: object) -> None:
    """Runs a kernel of csrc/cpu/kernels.h. The caller keeps its tensors alive meanwhile."""
    function = getattr(_library(_level.get()), kernel)
    threads = torch.get_num_threads()
    while needed := function(threads, _scratch.address, _scratch.size, *arguments):
        release_scratch()  # first, so that the old and the new are never both held
        _scratch.buffer = with_huge_pages(torch.empty(needed, dtype=torch.uint8, device="cpu"))
        _scratch.address, _scratch.size = _scratch.buffer.data_ptr(), needed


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


def whole(tensor: Tensor | None) -> int:
    """The address of a contiguous fp32 tensor whose shape was checked, or null for None."""
    if tensor is None:
        return 0
    return address(tensor) if tensor.is_contiguous() else dense(tensor, tensor.numel())


def spans_of(x: Tensor) -> int:
    """Into how many spans a sum over each image is split: enough for the threads, and short enough
    for fp32 sums."""
    area = x.shape[2] * x.shape[3]
    return min(max(-(-2 * torch.get_num_threads() // len(x)), area // 1024), area)
