"""The most arithmetic and memory traffic that this machine manages in a second."""

import functools
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from agrikern import ops
from agrikern.timing import clock
from agrikern.timing.clock import Run

SECONDS = 0.2
LEAST_BYTES = 1 << 20  # below it, a pass costs mostly its call
MOST_BYTES = 1 << 28  # far larger than any cache


def _least_seconds(runs: Mapping[str, Run], device: torch.device) -> float:
    return min(map(min, clock.samples(runs, device, SECONDS).values()))


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Per second, of the fastest GEMM. Kernels may widen a half dtype, so fp32 counts for it."""
    return max(_gemm_rate(device, kind, torch.get_num_threads()) for kind in {dtype, torch.float32})


@functools.cache
@torch.no_grad()
def _gemm_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """One product, as BLAS, PyTorch's conv and ours compute it."""
    channels = 4096 if device.type == "cuda" else 256
    batch = 4 if device.type == "cuda" else threads
    pixels = torch.randn(batch, 64, 64, channels, device=device, dtype=dtype)
    weight = torch.randn(channels, channels, 1, 1, device=device, dtype=dtype)
    x = pixels.permute(0, 3, 1, 2)
    runs = {
        "matmul": lambda: F.linear(pixels, weight.flatten(1)),
        "conv": lambda: F.conv2d(x, weight),
    }
    if device.type == "cpu":
        runs["ours"] = lambda: ops.conv_bn_act(x, weight, activation=None)
    return 2 * channels * x.numel() / _least_seconds(runs, device)


def bandwidth(device: torch.device, working_set: int) -> float:
    """Bytes read and written per second, from whichever cache holds so many."""
    size = min(max(1 << (max(working_set, 1).bit_length() - 1), LEAST_BYTES), MOST_BYTES)
    # A GPU's pass over a small set is timed as its launch, and so as slower than a large one's.
    sizes = {size, MOST_BYTES} if device.type == "cuda" else {size}
    return max(_pass_rate(device, each, torch.get_num_threads()) for each in sizes)


@functools.cache
def _pass_rate(device: torch.device, size: int, threads: int) -> float:
    values = torch.ones(size // 4, device=device, dtype=torch.float32)
    return 2 * size / _least_seconds({"in place": values.neg_}, device)
