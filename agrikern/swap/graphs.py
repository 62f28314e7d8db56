"""Replays a frozen model as CUDA graphs, so that one launch stands for all of its kernels."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from agrikern.runtime.backend import current_backend, report_failure

Run = Callable[[Tensor], Any]

MAX_GRAPHS = 8  # input shapes. Each graph keeps its input and outputs, and they share the rest.
MAX_SEEN = 256


class Capturer:
    """The calls to CUDA. All graphs share one pool of memory, so they must replay one at a time."""

    def __init__(self) -> None:
        self.pool, self.finished = torch.cuda.graph_pool_handle(), torch.cuda.Event()

    def capture(self, run: Run, x: Tensor) -> Run:
        with torch.cuda.device(x.device), torch.inference_mode(False), torch.no_grad():
            static, graph, stream = x.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # cuBLAS and cuDNN set up each stream at its first use
                run(static)
            with torch.cuda.graph(graph, self.pool, stream, capture_error_mode="thread_local"):
                outputs = run(static)

        def replay(x: Tensor) -> Any:
            with torch.cuda.device(x.device):
                self.finished.wait()  # for a replay on another thread's stream
                static.copy_(x)
                graph.replay()
                result = tree_map_only(Tensor, Tensor.clone, outputs)
                self.finished.record()
            return result

        return replay


def can_replay(x: Tensor) -> bool:
    return (
        x.is_cuda
        and x.numel() > 0
        and not (torch._C._is_any_autocast_enabled() or torch.cuda.is_current_stream_capturing())
    )


class Graphs:
    """A shape is captured when it comes a second time. The first call has compiled its kernels."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._capturer: Capturer | None = None
        self._seen: set[Any] = set()
        self._replays: dict[Any, Run | None] = {}

    def __call__(self, run: Run, x: Tensor) -> Any:
        key = (
            x.shape,
            x.stride(),
            x.dtype,
            x.device,
            current_backend(),
            torch.are_deterministic_algorithms_enabled(),
        )
        with self._lock:
            if key in self._seen and key not in self._replays and len(self._replays) < MAX_GRAPHS:
                self._replays[key] = self._capture(run, x)
            if replay := self._replays.get(key):
                return replay(x)
        result = run(x)
        self._seen = self._seen | {key} if len(self._seen) < MAX_SEEN else {key}
        return result

    def _capture(self, run: Run, x: Tensor) -> Run | None:
        try:
            self._capturer = self._capturer or Capturer()
            return self._capturer.capture(run, x)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            report_failure(
                f"a frozen model could not be captured ({reason})", "Its kernels run one by one"
            )
            return None
