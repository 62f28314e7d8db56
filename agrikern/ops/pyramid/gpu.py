"""Launches runtime/cuda_sources/pyramid.cu."""

import ctypes

from torch import Tensor

from agrikern.runtime import cuda_launch
from agrikern.runtime.cuda_launch import SHARED_BYTES, Kernel, Launch, Map, widest_pack
from agrikern.runtime.maps import new_map
from agrikern.runtime.triton_launch import card_of

MAX_LEVELS = 4
MAX_RADIUS = 127  # a winner's offset is one signed byte
BYTES_PER_ELEMENT = {"forward": 8, "backward": 14}  # of shared memory
MAX_PIXELS = SHARED_BYTES // BYTES_PER_ELEMENT["backward"]


class PyramidArgs(ctypes.Structure):
    _fields_ = (
        *((name, Map) for name in ("x", "out", "grad", "grad_x")),
        *((name, ctypes.c_int) for name in ("channels", "height", "width", "levels", "cascade")),
        ("radii", ctypes.c_int * MAX_LEVELS),
    )


def refusal(x: Tensor, radii: list[int]) -> str | None:
    if x.shape[2] * x.shape[3] > MAX_PIXELS:
        return f"a map of over {MAX_PIXELS} pixels does not fit in shared memory"
    if len(radii) > MAX_LEVELS or max(radii) > MAX_RADIUS:
        return f"over {MAX_LEVELS} pools, or a window wider than {2 * MAX_RADIUS + 1}"
    return None


def _run(
    direction: str, maps: tuple[Tensor | None, ...], x: Tensor, radii: list[int], cascade: bool
) -> None:
    batch, channels, height, width = x.shape
    plane_bytes = height * width * BYTES_PER_ELEMENT[direction]
    pack = widest_pack(*maps)
    # A map too small to fill the card lies in L2, so narrow loads do.
    if batch * channels < card_of(x.device).multiprocessors * pack:
        pack = 1
    while pack * plane_bytes > SHARED_BYTES:
        pack //= 2
    sizes = channels, height, width, len(radii), cascade, tuple(radii)
    arguments = PyramidArgs(*map(Map.of, maps), *sizes)
    kernel = Kernel.of("pyramid.cu", f"pyramid_pool_{direction}", x.dtype, pack)
    threads = min(-(-height * width // 32) * 32, 512)
    launch = Launch(kernel, batch * channels // pack, threads, pack * plane_bytes, arguments)
    cuda_launch.submit(launch, x)


def forward(x: Tensor, radii: list[int], cascade: bool) -> Tensor:
    batch, channels, height, width = x.shape
    out = new_map(x, (batch, len(radii) * channels, height, width))
    _run("forward", (x, out, None, None), x, radii, cascade)
    return out


def backward(
    grad: Tensor, x: Tensor, out: Tensor | None, radii: list[int], cascade: bool
) -> Tensor:
    grad_x = new_map(x)
    _run("backward", (x, out, grad, grad_x), x, radii, cascade)
    return grad_x
