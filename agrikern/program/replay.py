"""When a call on a GPU is recorded as CUDA graphs, and when it is replayed."""

import os
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from agrikern.program.ends import NO_ENDS, Ends
from agrikern.program.ir import Refusal
from agrikern.program.plan import plans_in_use
from agrikern.program.recording import Function, Memory, Recording
from agrikern.runtime import cuda_graphs, internals
from agrikern.runtime.backend import current_backend, report_failure, set_within

RECORDED_AT = 3  # the call with one signature
MAX_RECORDINGS = 8  # signatures. Each keeps its inputs and outputs, and they share the rest.
MAX_COUNTED = 256
# Graphs that are dropped before so many replays were wasted, which may happen so many times.
MIN_REPLAYS = 10
MAX_WASTED = 4
NOT_REPLAYED: Any = object()

_enabled = ContextVar("replay", default=os.environ.get("AGRIKERN_REPLAY") != "0")


def use_replay(enabled: bool) -> AbstractContextManager[bool]:
    """Turns the replay of CUDA graphs on or off for this thread, within a `with` block."""
    return set_within(_enabled, bool(enabled))


def is_enabled() -> bool:
    return _enabled.get()


def may_replay(device: torch.device) -> bool:
    """Whether a call on this device may be recorded or replayed, in the caller's present state.

    Not inside another capture, nor under activation checkpointing or offloading, which must see
    every tensor that is saved.
    """
    return (
        cuda_graphs.GraphPool.serves(device)
        and _enabled.get()
        and current_backend() in ("auto", "gpu")
        and plans_in_use.get() is None
        and not cuda_graphs.GraphPool.is_capturing()
        and not internals.has_saved_tensor_hooks()
    )


def gpu_settings() -> tuple[Any, ...]:
    """The process-wide settings that choose cuDNN's and cuBLAS's kernels, and ours."""
    backends: Any = torch.backends
    return (
        backends.cudnn.conv.fp32_precision,
        backends.cuda.matmul.fp32_precision,
        backends.cudnn.enabled,
        backends.cudnn.benchmark,
        backends.cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )


class Replayer:
    """The recordings of one function, by signature."""

    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}
        self.refusal: str | None = None  # why it records no more
        self._calls = Counter[Hashable]()
        self._addresses: list[int] = []
        self._memory: Memory | None = None
        self._replays = 0  # of the present graphs
        self._wasted = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without graphs."""
        return type(self), ()

    def drop(self) -> None:
        """Frees the graphs, once no backward pass needs them."""
        self.recordings = {}
        self._calls.clear()
        self._memory = None
        self._replays = 0

    def records_next(self, key: Hashable) -> bool:
        """Whether the next call with this signature would be recorded."""
        is_due = self._calls[key] >= RECORDED_AT - 1 and key not in self.recordings
        return is_due and not self.refusal and len(self.recordings) < MAX_RECORDINGS

    def __call__(
        self,
        key: Hashable,
        function: Function,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        ends: Ends = NO_ENDS,
    ) -> Any:
        """What `function` gives between its `ends`, or NOT_REPLAYED if the caller must run them."""
        with self._lock:
            addresses = list(map(Tensor.data_ptr, weights))
            if addresses != self._addresses:
                self._addresses = addresses
                if self.recordings:
                    self._wasted += self._replays < MIN_REPLAYS
                    self.drop()
                if self._wasted >= MAX_WASTED:
                    self.refusal = "its weights keep moving in memory"
            if self._memory and self._memory.is_claimed:
                return NOT_REPLAYED
            if key not in self.recordings:
                if not self.records_next(key):
                    if len(self._calls) >= MAX_COUNTED:
                        self._calls.clear()
                    self._calls[key] += 1
                    return NOT_REPLAYED
                self._record(key, function, inputs, weights, ends)
            recording = self.recordings.get(key)
            if recording is None:
                return NOT_REPLAYED
            self._replays += 1
            with recording.memory.lock:
                return recording.replay(inputs, weights, ends)

    def _record(
        self,
        key: Hashable,
        function: Function,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        ends: Ends,
    ) -> None:
        failure = None
        try:
            self._memory = self._memory or Memory(inputs[0].device)
            self.recordings[key] = Recording(function, inputs, weights, self._memory, ends)
            return
        except Refusal as refusal:
            self.refusal = str(refusal)
        except torch.OutOfMemoryError:
            self.refusal = "its graphs did not fit in memory"
        except (RuntimeError, ImportError) as error:
            first_line = str(error).partition("\n")[0]
            failure = self.refusal = f"it could not be captured ({first_line})"
        self.drop()
        if failure:
            report_failure(f"a call is not replayed: {failure}", "Its kernels run one by one")
