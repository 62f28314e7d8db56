"""Times rivals fairly, and measures memory and this machine's ceilings."""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from agrikern.runtime import native

Run = Callable[[], Any]

MIN_ROUNDS = 5
SAMPLE_SECONDS = (
    0.02  # a sample repeats a short call, so that one rival's caches cannot tax the next
)


def _seconds(run: Run, device: torch.device, calls: int = 1) -> float:
    """Wall clock per call, launch cost included."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait(device)
    return (time.perf_counter() - start) / calls


def medians(runs: Mapping[str, Run], device: torch.device, budget: float) -> dict[str, float]:
    """Median seconds of each, warmed up and interleaved for about `budget` seconds."""
    calls = {}
    for name, run in runs.items():
        _seconds(run, device, 2)
        calls[name] = max(1, round(SAMPLE_SECONDS / _seconds(run, device)))
    samples: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + budget
    for done in itertools.count():
        if done >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name, run in runs.items():
            samples[name].append(_seconds(run, device, calls[name]))
    return {name: statistics.median(values) for name, values in samples.items()}


def peak_bytes(run: Run, device: torch.device) -> int:
    """The most that one call holds at once, beyond what was allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
    native.release_scratch()  # so that it is counted
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes), default=0)


class Ceilings(NamedTuple):
    flops: float  # per second
    bandwidth: float  # bytes per second, read plus written

    def floor(self, flops: float, moved: float) -> float:
        return max(flops / self.flops, moved / self.bandwidth)


@functools.cache
def ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """What PyTorch reaches on a wide conv, and on a copy far larger than the caches."""
    channels, batch = (512, 32) if device.type == "cuda" else (128, 2)
    x = torch.randn(batch, channels, 64, 64, device=device, dtype=dtype)
    weight = torch.randn(channels, channels, 3, 3, device=device, dtype=dtype)
    x, weight = (t.contiguous(memory_format=torch.channels_last) for t in (x, weight))
    source = torch.rand(1 << 26, device=device)
    target = torch.empty_like(source)
    runs = {
        "conv": lambda: F.conv2d(x, weight, padding=1),
        "copy": lambda: torch.neg(source, out=target),
    }
    seconds = medians(runs, device, budget=0.3)
    return Ceilings(
        2 * 9 * channels * x.numel() / seconds["conv"], 2 * source.nbytes / seconds["copy"]
    )
