"""The CPU kernels with the vector width and tiles of AVX-512, on any CPU, under the sanitizers."""

import importlib.util
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pybind11
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agrikern.ops.dispatch import OPS
from agrikern.runtime import native
from agrikern.testing import verify
from agrikern.testing.catalog import select
from tests.offline.cuda_host import SANITIZE
from tests.ops.test_conv import check_bfloat16
from tests.ops.test_dot_product import check_attention
from tests.ops.test_nchw import check_gate, each_gate, shapes
from tests.ops.test_properties import between_nans, quick, widths
from tests.ops.test_properties import check as check_drawn
from tests.support import ROOT

NAME = "agrikern.runtime._cpu_wide"
TARGET = verify.Target("wide", "cpu", torch.device("cpu"), native.DTYPES, first_call_only=True)


@pytest.fixture(scope="module", autouse=True)
def _wide_module(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    compiler = [
        "env",
        "-u",
        "LD_PRELOAD",
        "c++",
        "-std=c++17",
        "-O0",
        "-fPIC",
        "-Wno-psabi",
    ]
    options = ["-DAGRIKERN_WIDE", "-DAGRIKERN_MODULE=_cpu_wide", "-fvisibility=hidden"]
    options += [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]

    # The linker keeps the first copy of an inline function, so the bindings go last.
    bindings = ROOT / "csrc/cpu/module.cpp"
    sources = [*(path for path in bindings.parent.glob("*.cpp") if path != bindings), bindings]

    def build(source):
        checks = [] if source == bindings else SANITIZE  # with them it is the slowest to build
        command = [*compiler, *checks, *options, "-c", source, "-o", folder / f"{source.stem}.o"]
        subprocess.run(command, check=True)
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        objects = list(pool.map(build, sources))
    subprocess.run(
        [*compiler, *SANITIZE, "-shared", *objects, "-o", folder / "wide.so"], check=True
    )
    spec = importlib.util.spec_from_file_location(NAME, folder / "wide.so")
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "levels", lambda: ("wide",))
        yield


@pytest.mark.parametrize(
    "check",
    [check for check in verify.plan(select(["op/"]), [TARGET]) if check.mode != "eval"],
    ids=lambda check: f"{check.case.name}-{check.variant}",
)
def test_parity(check):
    native.release_scratch()  # so that the sanitizer sees its true end
    outcome = verify.run(check)
    assert outcome.ok, outcome.detail


@pytest.mark.parametrize("op", OPS)
@quick(3)
@given(st.data(), widths)
def test_drawn_cases(op, data, channels):
    native.release_scratch()
    with TARGET.active():
        check_drawn(op, data.draw, channels, between_nans, torch.float32)


@quick(60)
@given(st.data())
def test_bfloat16_convs_with_the_dot_product(data):
    native.release_scratch()
    with TARGET.active():
        assert native.library().has_dot()
        check_bfloat16(data.draw)


@each_gate
@quick(3)
@given(shapes)
def test_gates_on_nchw(make, op, mode, shape):
    native.release_scratch()
    with TARGET.active():
        check_gate(make, op, mode, shape)


@quick(10)
@given(st.data())
def test_attention(data):
    native.release_scratch()
    with TARGET.active():
        check_attention(data.draw)
