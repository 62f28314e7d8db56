"""A replayed loop ends bit for bit as an unreplayed one. On the CPU, the graphs are a stand-in."""

import copy
import gc
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import agrikern
from agrikern import layers
from agrikern.parity.rule import float_tensors
from agrikern.program import replay
from agrikern.runtime import backend, cuda_graphs
from tests.program.loops import LOOPS, loss_of, one_pass
from tests.program.replaying import Wrapper, assert_replay_changes_nothing, assert_same, network
from tests.program.test_plans import python_calls
from tests.support import error, kernels_run, randomized


@pytest.mark.parametrize("loop", LOOPS)
def test_training_loop(loop, device, images, graphs):
    assert_replay_changes_nothing(network(device), loop, images, graphs)
    assert graphs.replays >= 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(
            layers.C3Ghost(3, 16), layers.CBAM(16), layers.CNAM(16, 16), layers.MP()
        ),
        lambda: nn.Sequential(layers.SAConv2d(3, 16, 3, 2), layers.CrissCrossAttention(16)),
        lambda: nn.Sequential(layers.C3HB(3, 32), layers.BoT3(32, 16, position="relative")),
        lambda: nn.Sequential(layers.Conv(3, 8, 3, 4), nn.Upsample(None, 2), layers.EVCBlock(8)),
        lambda: layers.C3(3, 8).to(memory_format=torch.channels_last),
    ],
)
def test_every_kind_of_node(make, device, images, graphs):
    model = agrikern.accelerate(randomized(Wrapper(make()))).to(device)
    assert_replay_changes_nothing(model, one_pass, images[:5], graphs)
    assert (graphs.captures, graphs.replays) == (2, 6)


@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"find_unused_parameters": True}])
def test_ddp(options, device, images, graphs, tmp_path):
    def with_accumulation(net, x, step):
        with net.no_sync() if step else nullcontext():
            one_pass(net, x.flip(3), step)
        one_pass(net, x, step)

    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/meet", rank=0, world_size=1)
    try:
        wrap = lambda model: nn.parallel.DistributedDataParallel(model, **options)  # noqa: E731
        assert_replay_changes_nothing(network(device), with_accumulation, images, graphs, wrap=wrap)
    finally:
        dist.destroy_process_group()
    assert graphs.replays >= 4


def test_ema_copy_follows_its_own_weights(device, images, graphs):
    def outputs(model):
        for x in images[:3]:
            one_pass(model, x, 0)
        average = copy.deepcopy(model).eval()
        results = []
        for x in images:
            one_pass(model, x, 0)
            for mine, other in zip(
                average.state_dict().values(), model.state_dict().values(), strict=True
            ):
                mine.copy_(0.5 * mine + 0.4 * other)
            with torch.no_grad():
                results += float_tensors(average(x))
        return results

    model = network(device)
    with agrikern.use_replay(False):
        expected = outputs(copy.deepcopy(model))
    assert_same(outputs(model), expected)
    assert graphs.captures == 3


def test_frozen_model_owns_its_results_and_bounds_its_graphs(device, graphs):
    frozen = agrikern.freeze(randomized(layers.C3(8, 8)).to(device))
    inputs = [torch.rand(1, 8, 2, width, device=device) for width in [*range(1, 12)] * 4]
    results = list(map(frozen, inputs))
    assert graphs.captures == replay.MAX_RECORDINGS
    assert graphs.replays == 2 * replay.MAX_RECORDINGS
    with agrikern.use_replay(False):
        assert_same(results, map(frozen, inputs))


def test_replayed_call_runs_no_python_for_its_layers(device, graphs, monkeypatch):
    def calls(name):
        model = agrikern.models.create(name).to(device)
        x = torch.rand(2, 3, 32, 32, device=device)
        for _ in range(3):
            model(x)
        (span,) = next(iter(model._agrikern_programs.compiled.values())).spans.parts
        (recording,) = span.replayer.recordings.values()
        monkeypatch.setattr(recording, "_forward", type(None))  # the stand-in's replay is Python
        return python_calls(lambda: model(x))

    assert calls("yolov5n") == calls("yolov7-tiny") < 100


def test_misuse_raises_as_it_does_without_replay(device, images, graphs):
    model = network(device)
    for x in images[:3]:
        one_pass(model, x, 0)
    loss = loss_of(model(x))
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = loss_of(model(x))
    weight = model.model[4].filter.weight
    (grad,) = torch.autograd.grad(loss, weight, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(grad.square().sum() + weight.sum(), weight)
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_checkpointing_is_not_replayed(device, images, graphs):
    def loop(net, x, step):
        loss_of(checkpoint(net, x, use_reentrant=False)).backward()

    assert_replay_changes_nothing(network(device), loop, images, graphs)
    assert graphs.captures == 0


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, RuntimeError])
def test_failed_capture_leaves_no_trace(fault, device, images, graphs, monkeypatch):
    def fail(*_):
        raise fault("no room")

    monkeypatch.setattr(cuda_graphs.GraphPool, "capture", fail)
    monkeypatch.setattr(backend, "_warned", set())
    warns = (
        pytest.warns(backend.KernelWarning, match="not replayed")
        if fault is RuntimeError
        else nullcontext()
    )
    with backend.set_within(backend._strict, False), warns:
        assert_replay_changes_nothing(network(device), one_pass, images, graphs)


def test_out_of_memory_beside_the_graphs_drops_them(device, graphs):
    model = agrikern.accelerate(Wrapper(layers.C3(8, 8), nn.Identity())).to(device).eval()
    failures = []

    def exhaust(*_):
        if failures:
            raise failures.pop()

    model.members[1].register_forward_hook(exhaust)
    x = torch.rand(1, 8, 4, 4, device=device)
    with torch.no_grad():
        expected = [model(x) for _ in range(3)][-1]
        failures.append(torch.OutOfMemoryError())
        assert torch.equal(model(x), expected)
        assert "did not fit in memory" in agrikern.explain(model).replay[""]
        failures.append(torch.OutOfMemoryError())
        with pytest.raises(torch.OutOfMemoryError):
            model(x)


def test_weights_that_keep_moving_end_the_recordings(device, graphs):
    model = layers.C3(8, 8).to(device)
    x = torch.rand(2, 8, 4, 4, device=device)
    kept = []
    for step in range(40):
        if step % 4 == 0:
            kept.append(model.cv1.conv.weight.data)
            model.cv1.conv.weight.data = kept[-1].clone()
        model(x)
    assert graphs.captures == 2 * replay.MAX_WASTED


def test_threads_share_a_replayed_model(device, graphs):
    frozen = agrikern.freeze(randomized(layers.C3(8, 8)).to(device))
    inputs = torch.randn(4, 1, 8, 6, 6, device=device)
    expected = list(map(frozen, inputs))
    results = {}

    def work(i):
        results[i] = [frozen(inputs[i]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert error([results[i] for i in range(4)], [[y] * 10 for y in expected]) < 1e-2
    assert graphs.replays >= 30


def test_replayed_model_is_freed_and_logs_its_kernels(device, images, graphs):
    model = network(device)
    logs = []
    for x in images[:4]:
        with kernels_run() as ran:
            one_pass(model, x, 0)
        logs.append(ran)
    assert logs == [logs[0]] * 4
    alive = weakref.ref(model.model[0].filter.weight)
    del model
    gc.collect()
    assert alive() is None


def test_loss(device, graphs):
    model = agrikern.models.create("yolov5n", 3).to(device)
    with agrikern.use_replay(False):
        predictions = [y.detach() for y in model(torch.rand(2, 3, 64, 64, device=device))]

    def results(criterion):
        generator = torch.Generator().manual_seed(0)
        found = []
        for step, count in enumerate((5, 0, 9, 30, 1, 300, 7, 7, 7, 7)):
            labels = torch.randint(2, (count, 2), generator=generator)
            targets = torch.cat((labels, 0.1 + torch.rand(count, 4, generator=generator) / 2), 1)
            levels = [(y + step / 10).requires_grad_() for y in predictions]
            criterion.hyp["box"] = 0.05 if step < 7 else 0.1
            total, terms = criterion(levels, targets.to(device))
            found += [total, terms, *torch.autograd.grad(total, levels)]
        return found

    with agrikern.use_replay(False):
        expected = results(agrikern.detect.ComputeLoss(model))
    assert_same(results(agrikern.detect.ComputeLoss(model)), expected)
    assert (graphs.captures, graphs.replays) == (4, 10)
    with agrikern.use_backend("reference"):
        assert error(expected, results(agrikern.detect.ComputeLoss(model))) < 1e-5
