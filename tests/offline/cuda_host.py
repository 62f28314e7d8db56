"""Stands in for the CUDA driver: takes the real launcher's launch, and runs it on the host."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from agrikern.runtime import cuda_launch

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@functools.cache
def _build(kernel, sources):
    code = f"""
        #include "cuda_host.h"
        #include "{kernel.source}"
        extern "C" void run(int blocks, int threads, size_t shared, void* args, size_t size) {{
          host::launch({kernel.name}, blocks, threads, shared, args, size);
        }}"""
    with tempfile.TemporaryDirectory() as folder:
        includes = [f"-I{Path(__file__).parent}", f"-I{sources}"]
        flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", *SANITIZE, *includes]
        command = [
            "env",
            "-u",
            "LD_PRELOAD",
            "c++",
            *flags,
            "-xc++",
            "-",
            "-o",
            f"{folder}/kernel.so",
        ]
        subprocess.run(command, input=code, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so").run


def submit(launch, on):
    assert launch.shared_bytes <= cuda_launch.SHARED_BYTES
    sizes = [ctypes.c_size_t(n) for n in (launch.shared_bytes, ctypes.sizeof(launch.arguments))]
    run = _build(launch.kernel, cuda_launch.SOURCES)
    run(launch.blocks, launch.threads, sizes[0], ctypes.byref(launch.arguments), sizes[1])
