"""The share of a frozen ultralytics model's call that is spent outside our kernels and SDPA.

python bench/ultralytics_models.py yolov8n yolo11n yolo12n yolo26n
"""

import sys
import time
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from ultralytics import YOLO

import agrikern
from agrikern.parity.case import randomize
from agrikern.runtime import native

SHAPE = (1, 3, 480, 640)
CALLS = 20


@contextmanager
def timing(owner, name, seconds):
    function = getattr(owner, name)

    def timed(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    with patch.object(owner, name, timed):
        yield


def attention_seconds(call):
    with torch.profiler.profile() as profile:
        call()
    name = f"aten::{F.scaled_dot_product_attention.__name__}"
    return sum(event.cpu_time_total for event in profile.events() if event.name == name) / 1e6


def measure(name):
    """Of the fastest call: its seconds, and those in kernels and SDPA."""
    network = YOLO(f"{name}.yaml").model
    randomize(network, torch.Generator().manual_seed(0))
    if "26" in name:
        network.end2end = True
    frozen = agrikern.freeze(network)
    image = torch.rand(SHAPE)
    frozen(image)
    calls = []
    seconds = []
    with timing(native, "call", seconds):
        for _ in range(CALLS):
            seconds.clear()
            start = time.perf_counter()
            frozen(image)
            calls.append((time.perf_counter() - start, sum(seconds)))
    total, kernels = min(calls)
    return total, kernels + min(attention_seconds(lambda: frozen(image)) for _ in range(5))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        total, inside = measure(name)
        print(f"{name}: {1e3 * total:.1f} ms, {1 - inside / total:.1%} outside kernels and SDPA")
