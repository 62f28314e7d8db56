"""The checks that need no GPU. Each is a pytest run in a process set up for it."""

import importlib.util
import subprocess

import pytest

from tests.support import run_python

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def run_checks(name, **environment):
    printed = run_python(
        "-m", "pytest", "-q", "--capture=sys", f"tests/offline/{name}.py", **environment
    )
    assert " passed" in printed.splitlines()[-1]


def sanitizer():
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


# The longest goes first, so that no worker is left waiting for one of them at the end.
@needs_triton
def test_gpu_kernels_compile_for_every_architecture():
    run_checks("check_compiled", TRITON_INTERPRET="0")


@needs_triton
def test_triton_kernels_in_the_interpreter():
    run_checks("check_interpreted", TRITON_INTERPRET="1")


def test_cpu_kernels_at_avx512_width_under_sanitizers():
    run_checks("check_wide", OMP_NUM_THREADS="2", **sanitizer())


@needs_triton
def test_cuda_kernels_on_the_host():
    run_checks("check_cuda_on_host", TRITON_INTERPRET="1", **sanitizer())


@needs_triton
def test_compiled_blocks():
    run_checks("check_blocks_compiled", TRITON_INTERPRET="0")


@needs_triton
def test_interpreted_blocks():
    run_checks("check_blocks_interpreted", TRITON_INTERPRET="1")
