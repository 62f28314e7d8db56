"""Launches cuda_sources/cast.cu, which copies many tensors to another dtype and layout at once."""

import ctypes
import functools
from collections.abc import Sequence
from math import prod

from torch import Tensor

from agrikern.runtime import cuda_launch
from agrikern.runtime.cuda_launch import Kernel, Launch
from agrikern.runtime.triton_launch import ceil_div

MAX_COPIES = 120  # kMaxCopies
MAX_ELEMENTS = 2**31  # of one tensor, since the kernel counts in 32 bits
PER_THREAD = 8  # kPerThread
THREADS = 256

Strides = tuple[int, ...]


class Copy(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("source", "target")),
        *((name, ctypes.c_uint) for name in ("count", "rows", "columns", "first_block")),
    )


class CastArgs(ctypes.Structure):
    _fields_ = (("copies", Copy * MAX_COPIES), ("count", ctypes.c_int))


def memory_order(shape: Sequence[int], strides: Strides) -> list[int] | None:
    """The dimensions longer than 1, outermost first. None if there are gaps or overlaps."""
    order = sorted((i for i, size in enumerate(shape) if size > 1), key=lambda i: -strides[i])
    dense = [prod(shape[inner] for inner in order[place + 1 :]) for place in range(len(order))]
    return order if dense == [strides[i] for i in order] else None


@functools.lru_cache(maxsize=4096)
def _transposition(shape: Sequence[int], source: Strides, target: Strides) -> Strides | None:
    """The rows and columns of the matrices whose transposition turns one layout into the other."""
    before = memory_order(shape, source)
    after = memory_order(shape, target)
    if before is None or after is None:
        return None
    if before == after:
        return 1, 1
    start = next(place for place, i in enumerate(before) if i != after[place])
    middle = before.index(after[start])
    rows = before[start:middle]
    columns = before[middle:]
    if after[start:] != columns + rows:
        return None
    return prod(shape[i] for i in rows), prod(shape[i] for i in columns)


def copy_all(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """The sources share a dtype, and so do the targets. None is empty.

    A target is contiguous, or has its first or second dimension innermost.
    """
    kernel = Kernel.of("cast.cu", "cast_tensors", sources[0].dtype, targets[0].dtype)
    pairs = list(zip(sources, targets, strict=True))
    for first in range(0, len(pairs), MAX_COPIES):
        arguments = CastArgs()
        blocks = 0
        read = []  # alive until the launch
        for given, target in pairs[first : first + MAX_COPIES]:
            fits = _transposition(given.shape, given.stride(), target.stride())
            source = given if fits else given.contiguous()
            matrix = fits or _transposition(source.shape, source.stride(), target.stride())
            assert matrix
            addresses = source.data_ptr(), target.data_ptr()
            arguments.copies[len(read)] = Copy(*addresses, source.numel(), *matrix, blocks)
            blocks += ceil_div(source.numel(), THREADS * PER_THREAD)
            read.append(source)
        arguments.count = len(read)
        cuda_launch.submit(Launch(kernel, blocks, THREADS, 0, arguments), targets[0])
