import pytest
import torch
from torch import nn

import agrikern
from agrikern import layers
from agrikern.ops.norm_act import cpu as norm_cpu
from agrikern.parity.case import Call, Case
from agrikern.parity.rule import Setting
from agrikern.timing import benchmark, clock, contenders
from agrikern.timing.bench import Options, measure
from agrikern.timing.contenders import Workload
from bench.pasted import Unit
from tests.support import error, kernels_run, randomized, spoil_kernel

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


@pytest.mark.parametrize("mode", ["inference", "training"])
def test_eager_is_a_restored_model(mode):
    work = Workload(*CASE.build(), Setting(mode=mode), is_model=False)
    with kernels_run() as ran:
        work.runner(work.baseline(channels_last=False), channels_last=False, backend="auto")()
    assert not ran


def shared_conv_output(self, x):
    z = self.conv(x)
    return self.norm(z) + z


def shared_activation_input(self, x):
    z = self.norm(self.conv(x))
    return self.act(z) + z


@pytest.mark.parametrize(
    ("forward", "is_folded", "in_place"),
    [
        (lambda self, x: self.act(self.norm(self.conv(x))), True, True),
        (shared_conv_output, False, True),
        (shared_activation_input, True, False),
    ],
)
def test_rival_is_tuned_only_where_its_result_stays(forward, is_folded, in_place):
    parts = {"conv": nn.Conv2d(4, 4, 1), "norm": nn.BatchNorm2d(4), "act": nn.ReLU()}
    module = randomized(Call(forward, fuse=nn.Identity(), **parts)).eval()
    x = torch.randn(1, 4, 5, 5)
    rival = Workload(module, [x], Setting(mode="inference"), is_model=False).baseline(False)
    assert (type(rival.norm) is not nn.BatchNorm2d, rival.act.inplace) == (is_folded, in_place)
    assert error(rival(x), module(x)) < 1e-5


def test_pytorch_gets_graphs_where_we_do(monkeypatch):
    class OnAGpu(Setting):
        """Says that it is on a GPU, and leaves its tensors on the CPU."""

        def module(self, module):
            return Setting().module(module)

        def inputs(self, inputs, channels_last):
            return Setting().inputs(inputs, channels_last)

    monkeypatch.setattr(contenders, "captured", lambda run, _: run)
    work = Workload(*CASE.build(), OnAGpu(torch.device("cuda")), is_model=False)
    graphs = {"eager_graph", "channels_last_graph", "accelerated_graph"}
    assert graphs <= work.contenders().keys()
    with agrikern.use_replay(False):
        assert not graphs & work.contenders().keys()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_every_graph_is_captured_on_a_card(mode):
    result = measure(CASE, Setting(torch.device("cuda"), torch.float16, mode), Options(seconds=0))
    assert {"channels_last_graph", "accelerated_graph"} <= result.milliseconds.keys(), result


@pytest.mark.parametrize("mode", ["inference", "training"])
def test_benchmark_of_a_users_module(mode):
    model = nn.Sequential(Unit(3, 8, 3), Unit(8, 8))
    state = {name: x.clone() for name, x in model.state_dict().items()}
    result = benchmark(model, torch.rand(2, 3, 12, 140), mode=mode, seconds=0)
    assert result.shapes == [[2, 3, 12, 140]]
    assert result.spread.keys() == result.milliseconds.keys() >= {"eager", "accelerated"}
    assert f"Sequential, {mode}, 2×3×12×140" in str(result)
    assert all(torch.equal(x, state[name]) for name, x in model.state_dict().items())
    with kernels_run() as ran:
        model(torch.rand(2, 3, 4, 4))
    assert not ran


@pytest.mark.parametrize(
    ("model", "options", "kind", "message"),
    [
        (nn.Linear(4, 4), {}, AssertionError, "no kernel ran"),
        (agrikern.freeze(Unit(4, 4)), {}, TypeError, "not a frozen one"),
        (Unit(4, 4), {"mode": "eval"}, ValueError, "mode must be"),
        (Unit(4, 4), {"dtype": "half"}, TypeError, "dtype must be"),
        (Unit(4, 4), {"seconds": float("inf")}, ValueError, "seconds must be"),
    ],
)
def test_benchmark_refuses(model, options, kind, message):
    with pytest.raises(kind, match=message):
        benchmark(model, torch.rand(1, 4, 4, 4), **options)


def test_spread_is_the_interquartile_range_over_the_median():
    assert clock.spread([8, 9, 10, 11, 500]) == pytest.approx(0.2)
