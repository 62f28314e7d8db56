"""Checks each op's GPU kernels on the user's own card, once per device and dtype."""

import threading
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from agrikern.parity import rule
from agrikern.parity.case import Case
from agrikern.runtime.backend import KernelError, set_within, strict, use_backend
from agrikern.runtime.threads import in_fresh_thread


class Checkable(Protocol):
    """An op."""

    name: str

    @property
    def cases(self) -> list[Case]: ...


_faults: dict[tuple[str, torch.device, torch.dtype], str | None] = {}
_lock = threading.Lock()
_checking = ContextVar("checking", default=False)


def passed(op: Checkable, x: Tensor) -> bool:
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


def _find_fault(op: Checkable, device: torch.device, dtype: torch.dtype) -> str | None:
    """Draws nothing from the global generator, which the user's other threads may be using."""
    try:
        with (
            set_within(_checking, True),
            use_backend("gpu"),
            strict(),
            # The caller may be autograd's one worker for this GPU, which is waiting for this check.
            torch.autograd.set_multithreading_enabled(False),
        ):
            module, inputs = op.cases[0].build()
            for mode in ("inference", "training"):
                result = rule.check(module, inputs, rule.Setting(device, dtype, mode), calls=1)
                if not result.passed:
                    return str(result.worst)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or driver can fail in any way
        return f"{type(error).__name__}: {error}"
    return None
