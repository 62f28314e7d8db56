import pytest
import torch

from agrikern import layers
from agrikern.ops.norm_act import cpu as norm_cpu
from agrikern.parity.case import Case
from agrikern.parity.rule import Setting
from agrikern.timing import clock
from agrikern.timing.bench import Options, measure
from agrikern.timing.contenders import Workload
from tests.support import error, kernels_run, spoil_kernel

CASE = Case("layer/small", lambda: layers.C3(32, 32), [(2, 32, 40, 40)], timed=True)


def test_contenders_agree_and_only_ours_run_kernels():
    work = Workload(*CASE.build(), Setting(mode="inference"), is_model=False)
    runs = work.contenders()
    assert not any(isinstance(m, torch.nn.BatchNorm2d) for m in work.baseline(False).modules())
    for name, run in runs.items():
        with kernels_run() as ran:
            result = run()
        assert bool(ran) == (name not in ("eager", "channels_last"))
        assert error(result, runs["eager"]()) < 1e-5


def test_peak_memory_counts_what_is_alive_at_once():
    def run():
        kept = torch.empty(1000, dtype=torch.uint8)
        return kept, [len(torch.empty(500, dtype=torch.uint8)) for _ in range(3)]

    assert clock.peak_bytes(run, torch.device("cpu")) == 1500


def test_training_keeps_less_than_eager():
    peaks = measure(CASE, Setting(), Options(batch_size=8, seconds=0)).peak_megabytes
    assert 0 < peaks["ours"] < peaks["eager"]


def test_case_that_fails_parity_gets_no_time(monkeypatch):
    spoil_kernel(monkeypatch, norm_cpu, "bind_forward", lambda y, *_: y + 0.01)
    result = measure(CASE, Setting(), Options(seconds=0))
    assert not result.passed
    assert not result.milliseconds


def test_floor_is_the_slower_of_arithmetic_and_memory():
    ceilings = clock.Ceilings(flops=100, bandwidth=10)
    assert (ceilings.floor(50, 1), ceilings.floor(50, 20)) == pytest.approx((0.5, 2))
