"""Times contenders fairly, and measures their memory."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from agrikern.parity.runs import Setting
from agrikern.runtime import native

Run = Callable[[], Any]

MIN_ROUNDS = 5
# A sample repeats a short call, so that little of it runs on the caches that another one left.
SAMPLE_SECONDS = 0.02
IDLE_POLL_SECONDS = 0.01  # other threads' CPU time may be counted only at the scheduler's tick
IDLE_POLLS = 30  # Intel's OpenMP spins the longest, for 200 ms


def _seconds(run: Run, device: torch.device, calls: int = 1) -> float:
    """Wall clock per call, launch cost included."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait(device)
    return (time.perf_counter() - start) / calls


def wait_until_idle() -> None:
    """A thread pool spins for a while after its work, on cores that the next runtime needs."""
    for _ in range(IDLE_POLLS):
        before = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        if time.process_time() - before < IDLE_POLL_SECONDS / 10:
            return


def samples(
    runs: Mapping[str, Run], device: torch.device, seconds: float, from_idle: bool = False
) -> dict[str, list[float]]:
    """Seconds per call of each, warmed up, in interleaved rounds for at least `seconds`."""
    calls = {}
    for name, run in runs.items():
        _seconds(run, device, calls=Setting(device).calls)
        calls[name] = max(1, round(SAMPLE_SECONDS / _seconds(run, device)))
    times: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + seconds
    for done in itertools.count():
        if done >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name, run in runs.items():
            if from_idle:
                wait_until_idle()
                run()  # wakes its own threads, and the cores
            times[name].append(_seconds(run, device, calls[name]))
    return times


def medians(runs: Mapping[str, Run], device: torch.device, seconds: float) -> dict[str, float]:
    times = samples(runs, device, seconds)
    return {name: statistics.median(values) for name, values in times.items()}


def spread(times: Sequence[float]) -> float:
    """The interquartile range, as a share of the median."""
    lower, median, upper = statistics.quantiles(times, n=4, method="inclusive")
    return (upper - lower) / median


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
