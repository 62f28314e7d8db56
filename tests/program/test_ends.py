"""At inference a replayed call reads the caller's input and writes the caller's results itself."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import agrikern
from agrikern import layers
from agrikern.parity.rule import float_tensors
from agrikern.program import ends, spans
from agrikern.runtime import internals
from agrikern.swap.freeze import Frozen
from tests.program.replaying import Wrapper, assert_same
from tests.support import kernels_run, randomized


@pytest.fixture(autouse=True)
def _every_input_is_large(monkeypatch):
    monkeypatch.setattr(spans, "MIN_DIRECT_BYTES", 0)


def images(device, count=6, channels=3):
    """Channels-last, since the CPU's stem would convert any other."""
    batch = torch.rand(count, 2, 32, 64, channels, device=device)
    return list(batch.permute(0, 1, 4, 2, 3))


def detector(device):
    return randomized(agrikern.models.create("yolov5n", 2)).to(device).eval()


def copies_made(model, x, monkeypatch):
    """The shapes of what a replayed call copies around its graph."""
    shapes = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__ in ("copy_", "clone"):
                shapes.append(args[0].shape)
            return op(*args, **(kwargs or {}))

    for _ in range(3):
        model(x)
    block = getattr(model, "model", model) if isinstance(model, Frozen) else model
    (span,) = next(iter(block._agrikern_programs.compiled.values())).spans.parts
    (recording,) = span.replayer.recordings.values()
    monkeypatch.setattr(recording, "_forward", type(None))  # the stand-in's replay copies
    monkeypatch.setattr(internals, "_dispatch_modes", lambda: 0)
    with Copies():
        model(x)
    return shapes


@pytest.mark.parametrize("prepare", [agrikern.freeze, agrikern.accelerate])
@torch.no_grad()
def test_detector_copies_nothing(prepare, device, graphs, monkeypatch):
    assert copies_made(prepare(detector(device)), images(device)[0], monkeypatch) == []


def test_small_input_is_copied_and_results_are_not(device, graphs, monkeypatch):
    x = images(device)[0]
    monkeypatch.setattr(spans, "MIN_DIRECT_BYTES", x.nbytes + 1)
    assert copies_made(agrikern.freeze(detector(device)), x, monkeypatch) == [x.shape]


class Ending(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.stem = layers.Conv(8, 8, 3)
        self.body = layers.C3(8, 8)
        self.last = layers.Conv(8, 8)
        self.finish = finish

    def forward(self, x):
        first = self.stem(x)
        inner = self.body(first)
        return self.finish(x, first, inner, self.last(inner))


MODELS = {
    "last-reads-the-input": lambda: Ending(lambda x, first, inner, y: y + x),
    "last-reads-the-first": lambda: Ending(lambda x, first, inner, y: y + first),
    "first-is-a-result": lambda: Ending(lambda x, first, inner, y: (first, y)),
    "graph-writes-a-result": lambda: Ending(lambda x, first, inner, y: (inner, y)),
    "pytorch-ends": lambda: Wrapper(nn.AvgPool2d(2), layers.C3(8, 8), nn.AvgPool2d(2)),
    "pytorch-allocates-the-first": lambda: Wrapper(layers.Conv(8, 8, 3, groups=2), layers.C3(8, 8)),
}


def assert_replay_changes_nothing(model, inputs, graphs, between=lambda step: None):
    """Every result is kept to the end, so that one that a later call overwrites would show."""

    def results():
        state = {name: x.clone() for name, x in model.state_dict().items()}
        found = []
        logs = []
        for step, x in enumerate(inputs):
            between(step)
            with torch.inference_mode(step % 2 == 1), torch.no_grad(), kernels_run() as ran:
                found += float_tensors(model(x))
            logs.append(ran)
        found += [x.clone() for x in model.buffers()]
        if not isinstance(model, Frozen):
            model.load_state_dict(state)
        return found, logs

    with agrikern.use_replay(False):
        expected, expected_logs = results()
    found, logs = results()
    assert_same(found, expected)
    assert logs == expected_logs
    assert graphs.replays >= 4


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_blocks(make, device, graphs):
    frozen = agrikern.freeze(randomized(make()).to(device))
    assert_replay_changes_nothing(frozen, images(device, channels=8), graphs)


def test_two_sizes_and_an_image_with_gaps(device, graphs):
    inputs = [x.contiguous()[..., : 64 - 32 * (i % 2)] for i, x in enumerate(images(device, 10))]
    assert_replay_changes_nothing(agrikern.freeze(detector(device)), inputs, graphs)


@pytest.mark.parametrize("training", [False, True])
def test_ends_read_live_weights_and_track_statistics_once(training, device, graphs):
    model = Ending(lambda x, first, inner, y: y)
    model = agrikern.accelerate(randomized(model)).to(device).train(training)

    def negate(step):
        for conv in (model.stem, model.last):
            conv.conv.weight.data.neg_()

    assert_replay_changes_nothing(model, images(device, channels=8), graphs, negate)


def test_fixed_result_survives_a_plan_that_allocates_otherwise():
    fixed = ends.FixedResult(lambda: torch.empty(4).fill_(1))
    fixed.fill(lambda: torch.empty(9).fill_(2)[:4] + 1)
    assert fixed.result.tolist() == [3] * 4
