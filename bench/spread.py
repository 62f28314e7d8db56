"""How a frozen model's work would spread over more threads than this machine has.

    python -m bench.spread [MODEL...] [--json FILE]

The kernels cut their work as for that many threads. One thread then runs and times every task, and
the tasks are dealt out in order to whichever thread would be free. That leaves out what threads
cost each other: memory bandwidth, shared caches and waking.
"""

import heapq
import time
from itertools import pairwise
from typing import Annotated
from unittest.mock import patch

import numpy as np
import torch
import typer

import agrikern
from agrikern.cli.output import JsonPath, print_table, write_json
from agrikern.runtime import native

MODELS = ["yolov5n", "yolov5s", "yolov5s-obstacle", "yolov7"]
CALLS = 7
WAKING = 5e-6  # seconds: a task shorter than this is not worth splitting


def task_seconds(model, image, threads):
    """The least seconds of each task, by parallel region, and those of a call outside its tasks."""
    library = native.library()
    calls = []
    serial = []
    with patch.object(torch, "get_num_threads", lambda: threads):
        model(image)
        for _ in range(CALLS):
            log = library.TaskLog()
            library.log_tasks_into(log)
            start = time.perf_counter()
            model(image)
            total = time.perf_counter() - start
            library.log_tasks_into(None)
            calls.append([[end - begin for begin, end in pairwise(r)] for r in log.regions])
            serial.append(total - sum(map(sum, calls[-1])))
    return [np.min(region, axis=0) for region in zip(*calls, strict=True)], min(serial)


def finish(tasks, threads):
    """When the last thread ends."""
    free = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(free, free[0] + seconds)
    return max(free)


def measure(name, model, size):
    image = torch.rand(1, 3, size, size)
    regions, serial = task_seconds(model, image, threads=1)
    alone = sum(map(sum, regions)) + serial
    for threads in (16, 64):
        regions, serial = task_seconds(model, image, threads)
        ends = [finish(tasks, threads) for tasks in regions]
        starved = [
            end - sum(tasks) / threads > max(end / 2, WAKING)
            for tasks, end in zip(regions, ends, strict=True)
        ]
        yield {
            "model": name,
            "size": size,
            "threads": threads,
            "regions": len(regions),
            "half_idle_regions": int(sum(starved)),
            "busy_share": sum(map(sum, regions)) / (threads * sum(ends)),
            "work_over_one_thread": (sum(map(sum, regions)) + serial) / alone,
            "serial_ms": 1e3 * serial,
            "serial_share": serial / (serial + sum(ends)),
            "speed_up": alone / (serial + sum(ends)),
        }


def main(models: Annotated[list[str] | None, typer.Argument()] = None, json: JsonPath = None):
    torch.set_num_threads(1)
    results = []
    for name in models or MODELS:
        model = agrikern.freeze(agrikern.models.create(name))
        for size in (320, 640):
            results += measure(name, model, size)
    rows = [[f"{x:.2f}" if isinstance(x, float) else str(x) for x in r.values()] for r in results]
    print_table([key.replace("_", " ") for key in results[0]], rows)
    write_json(json, results=results)


if __name__ == "__main__":
    typer.run(main)
