"""Runs the GPU paths on meta tensors, and lists what a card would have been asked to do.

A meta tensor has no values, so anything that would wait for a GPU raises.
"""

import ctypes
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agrikern.parity import first_use
from agrikern.runtime import cuda_launch, internals
from agrikern.runtime.backend import current_backend

META = torch.device("meta")
NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_", "lift_fresh")


@dataclass
class Launch:
    name: str
    bytes: int  # of the maps that it reads and writes, each counted once
    grid: tuple[int, ...] = ()
    variant: Any = None  # differs wherever a kernel of ours would be compiled again


def _bytes(values):
    return sum(
        x.nbytes
        for x in tree_leaves(values)
        if isinstance(x, torch.Tensor) and x.ndim >= 3 and not _is_weight(x)
    )


def _is_weight(x):
    return x.untyped_storage()._cdata in weights


weights = set()


def _specialisation(parameter, value):
    """Triton's rule: constants by value, integers by 1 and by 16, and pointers by alignment."""
    if isinstance(value, tuple) and not parameter.is_constexpr:
        return tuple(_specialisation(parameter, x) for x in value)
    if isinstance(value, torch.Tensor):
        aligned = value.storage_offset() * value.element_size() % 16 == 0
        return value.dtype, aligned or parameter.do_not_specialize_on_alignment
    if parameter.is_constexpr or not isinstance(value, int | float):
        return value
    return isinstance(value, float) or parameter.do_not_specialize or (value == 1, value % 16 == 0)


class _PyTorchKernels(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name == "convolution" and args[0].stride(1) == 1:  # as cuDNN answers
            result = result.contiguous(memory_format=torch.channels_last)
        if not func.is_view and not name.startswith(NO_KERNEL):
            self.launches.append(Launch(name, _bytes((args, result))))
            if name == "convolution" and args[2] is not None:  # cuDNN leaves the bias to an add
                self.launches.append(Launch("add_", 2 * result.nbytes))
        return result


@contextmanager
def dry_run(*modules, count_pytorch=True, autocast=None):
    """Meta tensors have no autocast, so that dtype only reaches our ops, and not PyTorch's."""
    launches = []
    maps = []
    weights.clear()
    weights.update(x.untyped_storage()._cdata for module in modules for x in module.parameters())

    def triton_launcher(kernel, grid):
        def record(*args, **kwargs):
            given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            variant = tuple(_specialisation(p, given[p.name]) for p in kernel.params)
            launches.append(
                Launch(kernel.__name__, _bytes(args), grid, (kernel.cache_key, variant))
            )

        return record

    def cuda_map(x, original=cuda_launch.Map.of):
        maps.append(x)
        return original(x)

    def cuda_launcher(launch, on):
        assert ctypes.sizeof(launch.arguments) <= 4096
        launches.append(Launch(launch.kernel.name, _bytes(maps), (launch.blocks,), launch.kernel))
        maps.clear()

    with ExitStack() as stack:
        for change in (
            patch.object(triton.JITFunction, "__getitem__", triton_launcher),
            patch.object(cuda_launch, "submit", cuda_launcher),
            patch.object(cuda_launch.Map, "of", cuda_map),
            patch.object(first_use, "passed", lambda *_: True),
            patch.object(internals, "_dispatch_modes", lambda: 0),
            *(
                patch(
                    f"agrikern.{user}.backend_for",
                    lambda _: "reference" if current_backend() == "reference" else "gpu",
                )
                for user in ("ops.dispatch", "ops.conv.planning")
            ),
        ):
            stack.enter_context(change)
        if autocast:
            stack.enter_context(patch("agrikern.runtime.maps.autocast_dtype", lambda _: autocast))
        if count_pytorch:
            stack.enter_context(_PyTorchKernels(launches))
        yield launches
