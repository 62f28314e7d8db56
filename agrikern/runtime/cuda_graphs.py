"""The calls to CUDA that replay makes. Tests put a stand-in for this class in its place."""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from agrikern.runtime.cuda_launch import new_stream

T = TypeVar("T")

CAPTURE_LOCK = threading.RLock()  # PyTorch allows one capture at a time in a process
_idle_streams: dict[int, list[int]] = defaultdict(list)  # of deleted pools, by device


class GraphPool:
    """Graphs that share their memory, so that running one overwrites what the others computed.

    They are captured on a stream that nothing else uses: destroying a graph frees the cuBLAS
    workspace of its stream.
    """

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda" and torch.version.hip is None

    @staticmethod
    def is_capturing() -> bool:
        """Whether the caller is capturing a graph of its own."""
        return torch.cuda.is_current_stream_capturing()

    def __init__(self, device: torch.device) -> None:
        self._device = device
        idle = _idle_streams[device.index]
        stream = idle.pop() if idle else new_stream(device.index)
        weakref.finalize(self, idle.append, stream)
        self._stream = torch.cuda.ExternalStream(stream, device)
        self._memory = torch.cuda.graph_pool_handle()
        self._finished = torch.cuda.Event()

    def capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Records the launches of `function` without running them.

        Gives what runs them in the current stream, and the result, whose tensors each run fills.
        """
        graph = torch.cuda.CUDAGraph()
        with CAPTURE_LOCK, torch.cuda.device(self._device):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # a pool cannot use what the ordinary allocator has cached
            collects = gc.isenabled()
            gc.disable()  # destroying another graph would end the capture
            try:
                with torch.cuda.stream(self._stream):
                    graph.capture_begin(self._memory, capture_error_mode="thread_local")
                    try:
                        result = function()
                    except BaseException:
                        with suppress(RuntimeError):
                            graph.capture_end()
                        raise
                    graph.capture_end()
            finally:
                if collects:
                    gc.enable()
        return graph.replay, result

    def wait(self) -> None:
        """Makes the current stream wait for the last use, which may have been on another."""
        self._finished.wait(torch.cuda.current_stream(self._device))

    def release(self) -> None:
        self._finished.record(torch.cuda.current_stream(self._device))
