"""Checks each op's GPU kernels on the user's own card, once per device and dtype."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from agrikern.runtime import parity
from agrikern.runtime.backend import KernelError, setting, strict, use_backend

if TYPE_CHECKING:
    from agrikern.runtime.op import Op

T = TypeVar("T")

_faults: dict[tuple[str, torch.device, torch.dtype], str | None] = {}
_lock = threading.Lock()
_checking = ContextVar("checking", default=False)


def in_fresh_thread(function: Callable[[], T]) -> T:
    """Runs a function clear of the caller's grad mode, autocast, checkpointing and backend."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        return pool.submit(Context().run, function).result()


def passed(op: "Op", x: Tensor) -> bool:
    """False if the check cannot run now. Raises KernelError if the op failed it."""
    key = (op.name, x.device, x.dtype)
    if key not in _faults:
        if _checking.get():
            return True
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        with _lock:
            if key not in _faults:
                _faults[key] = in_fresh_thread(lambda: _find_fault(op, x.device, x.dtype))
    if fault := _faults[key]:
        raise KernelError(
            f"agrikern's {op.name} failed its check on {x.device}, {x.dtype}: {fault}"
        )
    return True


def _find_fault(op: "Op", device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        with setting(_checking, True), use_backend("gpu"), strict():
            module, inputs = op.cases[0].build()
            for mode in ("inference", "training"):
                result = parity.check(module, inputs, parity.Setting(device, dtype, mode))
                if not result.passed:
                    return str(result.worst)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or driver can fail in any way
        return f"{type(error).__name__}: {error}"
    return None
