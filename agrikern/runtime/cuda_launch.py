"""Compiles the CUDA sources with NVRTC at first use, and launches them through the driver."""

import ctypes
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.runtime.backend import KernelError
from agrikern.runtime.maps import pixel_stride

SOURCES = Path(__file__).parent / "cuda_sources"
TYPES = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
SHARED_BYTES = 48 * 1024  # what a block may have on every card, without opting in


class Kernel(NamedTuple):
    source: str  # a file of SOURCES
    name: str  # with its template arguments

    @classmethod
    def of(cls, source: str, template: str, *arguments: torch.dtype | int) -> "Kernel":
        spelled = [TYPES[x] if isinstance(x, torch.dtype) else str(x) for x in arguments]
        return cls(source, f"{template}<{', '.join(spelled)}>")


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    arguments: ctypes.Structure  # every kernel takes one struct


class Map(ctypes.Structure):
    """The Map of common.cuh."""

    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_longlong))

    @classmethod
    def of(cls, x: Tensor | None) -> "Map":
        return cls() if x is None else cls(x.data_ptr(), pixel_stride(x))


def widest_pack(*maps: Tensor | None) -> int:
    """How many channels one aligned access of at most 16 bytes can take from all these maps."""
    present = [x for x in maps if x is not None]
    size = present[0].element_size()
    bits = 16 // size
    for x in present:
        bits |= x.shape[1] | (pixel_stride(x) or 1) | x.data_ptr() // size
    return bits & -bits


def _unwrap(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError("CUDA out of memory while loading an agrikern kernel")
    if status != 0:
        raise KernelError(f"CUDA call failed with {status.name}")
    return values[0] if values else None


@functools.cache
def compile_kernel(kernel: Kernel, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    """The machine code and the mangled name. This needs no GPU and no CUDA toolkit."""
    from cuda.bindings import nvrtc

    source = (SOURCES / kernel.source).read_bytes()
    program = _unwrap(nvrtc.nvrtcCreateProgram(source, kernel.source.encode(), 0, [], []))
    try:
        _unwrap(nvrtc.nvrtcAddNameExpression(program, kernel.name.encode()))
        options = ["--gpu-architecture=sm_{}{}".format(*capability), "--std=c++17", f"-I{SOURCES}"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != 0:
            log = b" " * _unwrap(nvrtc.nvrtcGetProgramLogSize(program))
            _unwrap(nvrtc.nvrtcGetProgramLog(program, log))
            raise KernelError(f"{kernel.name} did not compile: {log.decode()}")
        code = b" " * _unwrap(nvrtc.nvrtcGetCUBINSize(program))
        _unwrap(nvrtc.nvrtcGetCUBIN(program, code))
        return code, _unwrap(nvrtc.nvrtcGetLoweredName(program, kernel.name.encode()))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _primary_context(index: int) -> Any:
    from cuda.bindings import driver

    _unwrap(driver.cuInit(0))
    return _unwrap(driver.cuDevicePrimaryCtxRetain(_unwrap(driver.cuDeviceGet(index))))


@functools.cache
def _function(kernel: Kernel, index: int) -> Any:
    from cuda.bindings import driver

    code, name = compile_kernel(kernel, torch.cuda.get_device_capability(index))
    return _unwrap(driver.cuModuleGetFunction(_unwrap(driver.cuModuleLoadData(code)), name))


def new_stream(index: int) -> int:
    """A stream of our own. PyTorch deals out the same 32 again and again."""
    from cuda.bindings import driver

    _unwrap(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        return int(
            _unwrap(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        )
    finally:
        _unwrap(driver.cuCtxPopCurrent())


def submit(launch: Launch, on: Tensor) -> None:
    """Runs a kernel on the device of `on`, in that device's current stream."""
    from cuda.bindings import driver

    index = on.get_device()
    stream = driver.CUstream(torch.cuda.current_stream(index).cuda_stream)
    pointers = (ctypes.c_void_p * 1)(ctypes.addressof(launch.arguments))
    # PyTorch works in the primary context, but need not have made it current in this thread.
    _unwrap(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        shape = (launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
        function = _function(launch.kernel, index)
        _unwrap(driver.cuLaunchKernel(function, *shape, stream, ctypes.addressof(pointers), 0))
    finally:
        _unwrap(driver.cuCtxPopCurrent())
