"""The timed cases as a pytest-benchmark suite: `pytest bench -k "c3 and inference"`.

Each case and mode is one group, with a row per contender. pytest-benchmark times the rows one after
another, so quote ratios from `agrikern bench`, which interleaves them.
"""

import functools

import pytest
import torch

from agrikern.parity.rule import Setting
from agrikern.testing.catalog import is_model, select
from agrikern.timing.bench import check_parity
from agrikern.timing.contenders import Workload
from agrikern.timing.measurement import OURS, PYTORCH

ON_GPU = torch.cuda.is_available()
CASES = {case.name: case for case in select(timed=True)}


@functools.lru_cache(maxsize=1)
def contenders(name, mode):
    device, dtype = ("cuda", torch.float16) if ON_GPU else ("cpu", torch.float32)
    case = CASES[name]
    work = Workload(*case.build(), Setting(torch.device(device), dtype, mode), is_model(case))
    verdict = check_parity(work)
    assert verdict.passed, str(verdict.worst)
    return work.contenders()


@pytest.mark.parametrize("contender", [name for name in (*PYTORCH, *OURS) if name != "compiled"])
@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize("name", CASES)
def test_speed(benchmark, name, mode, contender):
    if mode == "training" and not CASES[name].trainable:
        pytest.skip("inference only")
    run = contenders(name, mode).get(contender)
    if run is None:
        pytest.skip("not a way to run this case")

    def finished():
        run()
        if ON_GPU:
            torch.cuda.synchronize()

    finished()
    benchmark.group = f"{name}, {mode}"
    benchmark(finished)
