"""Forks, long runs, and machines that lack something."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

FORKED = """
import importlib, sys
if sys.argv[1] == "before": importlib.import_module("cv2")
import torch, agrikern
if sys.argv[1] == "after": importlib.import_module("cv2")
from tests.support import error, kernels_run

torch.set_num_threads(2)
block, x = agrikern.freeze(agrikern.layers.C3Ghost(64, 64)), torch.rand(2, 64, 80, 80)
expected = block(x)

class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, _):
        with kernels_run() as ran:
            y = block(x)
        return error(y, expected) if ran else 1.0

options = {"num_workers": 2, "timeout": 60, "multiprocessing_context": "fork"}
loader = torch.utils.data.DataLoader(Items(), **options)
print(max(loader).item() < 1e-6)
"""


@pytest.mark.parametrize("opencv", ["before", "after"])
def test_forked_workers_after_threads(opencv):
    assert run_python("-c", FORKED, opencv).split() == ["True"]


def test_one_thread_means_one_thread():
    code = """
import os, torch, agrikern
torch.set_num_threads(1)
block, x = agrikern.layers.C3(64, 64), torch.rand(2, 64, 80, 80)
before = len(os.listdir("/proc/self/task"))
with torch.no_grad():
    block(x)
print(len(os.listdir("/proc/self/task")) - before)
"""
    assert run_python("-c", code, OMP_NUM_THREADS="2").split() == ["0"]


def test_memory_stays_flat_over_ten_thousand_shapes():
    code = """
import gc, resource, torch, agrikern
torch.set_num_threads(1)
block = agrikern.layers.GhostConv(4, 8)
frozen, peaks = agrikern.freeze(block), []
for call in range(10_000):
    x = torch.rand(1, 4, 100 - call % 97, 106 - call % 103)
    block(x).sum().backward() if call % 4 == 0 else frozen(x)
    if call in (999, 9_999):
        for _ in range(8):  # each stops tracking one more level of nested tuples of numbers
            gc.collect()
        peaks.append((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, len(gc.get_objects())))
print(*(last - first for first, last in zip(*peaks)))
"""
    kilobytes, objects = map(int, run_python("-c", code).split())
    assert kilobytes < 4000
    assert objects < 200


def test_without_triton():
    code = """
import sys, warnings
sys.modules["triton"] = None
import torch, agrikern
from agrikern.runtime import backend
from tests.support import error, kernels_run
block, x = agrikern.layers.Conv(8, 8).eval(), torch.rand(1, 8, 6, 6)
with kernels_run() as ran:
    expected = block(x)
backend.gpu_kernels_take_cpu_tensors = True  # as if these tensors were on a card
with agrikern.use_backend("gpu"), warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    results = [block(x), block(x)]
named = all("triton" in str(warning.message) for warning in caught)
print(bool(ran), error(results, [expected] * 2) < 1e-6, named, len(caught))
"""
    # One warning for each of the two ops.
    assert run_python("-c", code, AGRIKERN_STRICT="0").split() == ["True", "True", "True", "2"]


COMPILE = """
import sys, torch, triton
from unittest.mock import patch
import agrikern
from agrikern.runtime import backend
from tests.offline.check_compiled import Driver

def launcher(kernel, grid):
    def compile_then_stand_in(*args, **kwargs):
        kernel.warmup(*args, grid=grid, **kwargs).asm["cubin"]
        raise torch.OutOfMemoryError  # no card to run it on; this alone passes through the check
    return compile_then_stand_in

triton.runtime.driver.set_active(Driver(90))
backend.gpu_kernels_take_cpu_tensors, x = True, torch.rand(1, 16, 4, 4)
with patch.object(triton.JITFunction, "__getitem__", launcher), agrikern.use_backend("gpu"):
    try:
        results = [agrikern.ops.max_pool_2x2(x) for _ in range(2)]
        expected = torch.nn.functional.max_pool2d(x, 2)
        print("fell back", all(torch.equal(y, expected) for y in results))
    except torch.OutOfMemoryError:
        print("compiled")
"""


def test_compile_cache_shared_damaged_and_unwritable(tmp_path):
    """Triton has the only cache on disk, which it keys by source and version."""
    pytest.importorskip("triton")

    def start(cache):
        environment = os.environ | {
            "TRITON_CACHE_DIR": str(cache),
            "AGRIKERN_STRICT": "0",
            "TRITON_INTERPRET": "0",
        }
        return subprocess.Popen(
            [sys.executable, "-c", COMPILE],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def outcome(process):
        printed, errors = process.communicate(timeout=300)
        return printed.strip(), errors.count("KernelWarning: ")

    shared, damaged, killed = (tmp_path / name for name in ("shared", "damaged", "killed"))
    assert list(map(outcome, [start(shared) for _ in range(4)])) == [("compiled", 0)] * 4
    for path in shutil.copytree(shared, damaged).rglob("*.json"):
        path.write_bytes(path.read_bytes()[:20])
    for path in shutil.copytree(shared, killed).rglob("*"):  # as a build leaves it halfway
        if path.suffix in (".json", ".cubin"):
            path.unlink()
    (tmp_path / "file").touch()
    results = list(
        map(outcome, [start(cache) for cache in (killed, damaged, tmp_path / "file/cache")])
    )
    assert results[0] == ("compiled", 0)
    assert results[1] in (("compiled", 0), ("fell back True", 1))
    assert results[2] == ("fell back True", 1)
