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
from tests.program.graphs import counted_graphs
from tests.program.loops import LOOPS, loss_of, one_pass, trained
from tests.program.test_plans import python_calls
from tests.support import error, kernels_run, randomized
from tests.swap import host

STEPS = 7


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On a card, calls that are not replayed must run the same kernels as those that are."""
    with agrikern.use_backend("gpu") if request.param == "cuda" else nullcontext():
        yield request.param


@pytest.fixture
def graphs(device):
    with counted_graphs(device) as counts:
        yield counts


def network(device):
    return agrikern.accelerate(randomized(host.Model())).to(device)


def assert_same(results, expected):
    pairs = list(zip(results, expected, strict=True))
    assert all(torch.equal(a, b) and a.isfinite().all() for a, b in pairs)


def assert_replay_changes_nothing(model, loop, images, graphs, **options):
    torch.manual_seed(1)
    with agrikern.use_replay(False):
        expected = trained(copy.deepcopy(model), loop, images, **options)
    assert graphs.captures == 0
    torch.manual_seed(1)
    assert_same(trained(copy.deepcopy(model), loop, images, **options), expected)


@pytest.fixture
def images(device):
    return torch.randn(STEPS, 2, 3, 32, 40, device=device)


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


class Wrapper(nn.Module):
    def __init__(self, *members):
        super().__init__()
        self.members = nn.Sequential(*members)

    def forward(self, x):
        return self.members(x)


class Pasted(nn.Module):
    """A block that we have no kernel for."""

    def __init__(self, behave):
        super().__init__()
        self.unit = host.Unit(8, 8)
        self.gain = nn.Parameter(torch.ones(8, 1, 1))
        self.behave = behave
        self.options = {"power": 2}

    def forward(self, x):
        return self.behave(self, self.unit(x) * self.gain)


def around(behave, device):
    model = Wrapper(layers.C3(3, 8), Pasted(behave), layers.C3(8, 8))
    return agrikern.accelerate(randomized(model)).to(device)


def stores_its_map(self, y):
    self.seen = y.detach()
    return y.tanh()


@pytest.mark.parametrize(
    ("behave", "reason"),
    [
        (lambda self, y: y.tanh() * y.mean((2, 3), keepdim=True), None),
        (lambda self, y: y.tanh() ** self.options["power"], None),
        (stores_its_map, "changes `seen`"),
        (lambda self, y: y if y.mean() > 0 else -y, "waits for a tensor's values"),
        (lambda self, y: y * y.mean().item(), "waits for a tensor's values"),
        (lambda self, y: y * torch.tensor([2.0]).to(y), None),
        (lambda self, y: y * torch.tensor([len(y)]).to(y), "makes a tensor on the host"),
        (lambda self, y: y.tanh() ** self.options["power"] / len(y), None),
    ],
)
def test_unknown_block_is_captured_only_if_it_is_pure(behave, reason, device, images, graphs):
    model = around(behave, device)

    def loop(net, x, step):
        net.members[1].options["power"] = 2 if step < 4 else 3
        one_pass(net, x, step)
        reports.append(agrikern.explain(net).replay[""])

    reports = []
    assert_replay_changes_nothing(model, loop, images, graphs)
    assert graphs.replays >= 4
    assert (
        ("in 2 parts" in reports[-1] and reason in reports[-1])
        if reason
        else "as a whole" in reports[-1]
    ), reports[-1]


def test_unknown_model_is_captured_whole(device, images, graphs):
    model = agrikern.accelerate(randomized(Pasted(lambda self, y: {"map": y.sin(), "none": None})))
    model.unit = agrikern.accelerate(host.Unit(3, 8))

    def loop(net, x, step):
        net(x)["map"].square().mean().backward()

    assert_replay_changes_nothing(model.to(device), loop, images, graphs)
    assert graphs.replays == 2 * (STEPS - 2)


def test_dropout_draws_anew_on_each_replay(device, graphs):
    model = agrikern.accelerate(Wrapper(layers.C3(8, 8), nn.Dropout(0.5))).to(device)
    x = torch.randn(2, 8, 6, 6, device=device)
    masks = torch.stack([model(x).detach() == 0 for _ in range(6)])
    assert graphs.replays == 4
    assert len(masks.unique(dim=0)) == 6


def test_hooked_block_sees_the_whole_gradient_of_its_input(device, images, graphs):
    def gradient(model):
        seen = []
        model.model[2].left.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
        for x in images:
            (grad,) = torch.autograd.grad(loss_of(model(x)), seen[-1])
        return grad

    model = network(device)
    expected = gradient(agrikern.restore(copy.deepcopy(model)))
    assert error(gradient(model), expected) < (1e-4 if device == "cpu" else 2e-2)


class ReturnsItsFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = layers.C3(3, 8)
        self.head = layers.C3(8, 8)

    def forward(self, x):
        features = self.body(x)
        return self.head(features), features


def test_a_returned_map_that_is_also_read_is_replayed_with_its_whole_gradient(
    device, images, graphs
):
    def gradients(model):
        for x in images:
            y, features = model(x)
            found = torch.autograd.grad(y.square().sum(), [features, model.body.cv1.conv.weight])
        return found

    model = randomized(ReturnsItsFeatures()).to(device)
    expected = gradients(agrikern.restore(copy.deepcopy(model)))
    assert error(gradients(agrikern.accelerate(model)), expected) < (
        1e-4 if device == "cpu" else 2e-2
    )
    assert agrikern.explain(model).replay[""].startswith("replayed in 2 parts, 2 recordings")


def test_block_that_changes_its_input_is_not_replayed(device, graphs):
    model = agrikern.accelerate(Wrapper(nn.ReLU(inplace=True), layers.C3(8, 8))).to(device).eval()
    with torch.no_grad():
        for x in torch.randn(5, 1, 8, 4, 4, device=device):
            model(x)
            assert x.min() == 0
    assert "changes its input in place" in agrikern.explain(model).replay[""]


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
