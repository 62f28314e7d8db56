"""The CUDA sources on the host, with real barriers, under AddressSanitizer and UBSan."""

import shutil

import pytest
import torch

import agrikern
from agrikern.ops.dispatch import GPU_DTYPES
from agrikern.parity import first_use
from agrikern.runtime import cuda_launch
from tests.offline import cuda_host, emulation
from tests.ops.test_pooling import POOLS, check_ties


@pytest.fixture(autouse=True)
def _on_the_host(monkeypatch):
    monkeypatch.setattr(cuda_launch, "submit", cuda_host.submit)
    monkeypatch.setattr(first_use, "passed", lambda *_: True)
    with agrikern.use_backend("gpu"):
        yield


def chosen(param):
    """Each dtype and pack is a compilation, so the half types run each op's first case only."""
    check = param.values[0]
    if (
        check.mode == "training"
        and check.dtype is torch.bfloat16
        and "depthwise" in check.case.name
    ):
        return False  # its norm is Triton's, whose interpreter gets bf16 wrong
    first = next(c for c in CASES if c.name.split("/")[1] == check.case.name.split("/")[1])
    return check.dtype.itemsize == 4 or check.case is first


CASES = emulation.op_cases(cuda=True)


@pytest.mark.parametrize("check", list(filter(chosen, emulation.checks(CASES, GPU_DTYPES))))
def test_parity(check, monkeypatch):
    emulation.assert_passes(check, monkeypatch)


@pytest.mark.parametrize("pool", ["cascade", "direct"])
def test_ties(pool):
    check_ties(POOLS[pool], "cpu")


def test_a_missing_barrier_is_caught(monkeypatch, tmp_path):
    sources = shutil.copytree(cuda_launch.SOURCES, tmp_path / "cuda")
    text = (sources / "pyramid.cu").read_text()
    (sources / "pyramid.cu").write_text(text.replace("__syncthreads();", "", 1))
    monkeypatch.setattr(cuda_launch, "SOURCES", sources)
    with pytest.raises(AssertionError):
        check_ties(POOLS["cascade"], "cpu")
