"""Without gradients, a CPU plan runs its kernels in one native call, and no caller can tell."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import agrikern
from agrikern import layers
from agrikern.program import sequence
from agrikern.program.footprints import Footprint
from agrikern.runtime import native
from tests.support import channels_last, error, randomized
from tests.swap import attention

pytestmark = pytest.mark.usefixtures("_no_gradients")


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


def plain(block, x):
    with agrikern.use_backend("reference"):
        return block(x)


@pytest.fixture(scope="module")
def detector():
    return randomized(agrikern.models.create("yolov5n", num_classes=2)).eval()


@pytest.mark.parametrize("prepare", [agrikern.freeze, copy.deepcopy], ids=["frozen", "live"])
def test_a_detector_is_one_call_with_the_bits_of_the_first(detector, prepare, monkeypatch):
    model = prepare(detector)
    first, second = torch.rand(2, 1, 3, 64, 96)
    planned = model(first)
    runs = []
    run_sequence = native.run_sequence
    monkeypatch.setattr(native, "run_sequence", lambda *args: runs.append(run_sequence(*args)))
    model(first)
    assert 1 <= len(runs) <= 2  # a live head scales its anchors in between
    monkeypatch.delattr(native, "call")
    again = model(first)
    other = model(second)
    assert error(again, planned) == 0
    assert error(other, plain(detector, second)) < 1e-4


def test_live_weights_may_move_and_change():
    block = randomized(layers.C3(8, 8)).eval()
    x = torch.randn(2, 8, 5, 5)
    block(x)
    for tensor in (*block.parameters(), *block.buffers()):
        tensor.data = 2 * tensor.data
    assert error(block(x), plain(block, x)) < 1e-5


def test_inputs_that_shared_memory_in_the_first_call_need_not_later():
    block = randomized(layers.BiFPN_Add2(8, 8)).eval()
    x, y = torch.randn(2, 1, 5, 5, 8).permute(0, 1, 4, 2, 3)
    block([x, x])
    assert error(block([x, y]), plain(block, [x, y])) < 1e-5


def test_weights_that_were_tied_in_the_first_call_need_not_be_later():
    block = randomized(layers.Conv(8, 8)).eval()
    block.bn.bias.data = block.bn.weight.data
    x = torch.randn(2, 8, 5, 5)
    block(x)
    block.bn.bias.data = torch.randn(8)
    assert error(block(x), plain(block, x)) < 1e-5


def test_statistics_are_tracked_once_though_the_scratch_must_grow():
    block = randomized(nn.Sequential(layers.Conv(8, 8), layers.Conv(8, 64, 3)))
    twin = copy.deepcopy(block)
    agrikern.accelerate(block)
    for x in torch.randn(3, 2, 8, 9, 9):
        native.release_scratch()
        block(x)
        plain(twin, x)
    assert error(list(block.buffers()), list(twin.buffers())) < 1e-5
    assert block[0].bn.num_batches_tracked == twin[0].bn.num_batches_tracked


def test_threads_share_a_frozen_model(detector):
    frozen = agrikern.freeze(detector)
    images = torch.rand(8, 1, 3, 64, 64)
    expected = list(map(frozen, images))
    with ThreadPoolExecutor(4) as pool:
        assert error(list(pool.map(frozen, images)), expected) < 1e-5


def test_maps_too_large_for_an_arena_run_step_by_step(monkeypatch):
    monkeypatch.setattr(sequence, "MAX_ARENA_BYTES", 100)
    monkeypatch.delattr(native, "run_sequence")
    block = randomized(layers.C3(8, 8)).eval()
    x = torch.randn(2, 8, 5, 5)
    block(x)
    assert error(block(x), plain(block, x)) < 1e-5


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 300), st.integers(0, 5)), max_size=12))
def test_buffers_that_live_together_lie_apart(drawn):
    buffers = [
        sequence.Buffer(Footprint(0, size, (), (), torch.uint8), None, step, step + life)
        for step, (size, life) in enumerate(drawn)
    ]
    offsets, size = sequence.place_in_arena(buffers)
    for i, earlier in enumerate(buffers):
        end = offsets[earlier] + earlier.footprint.end
        assert end <= size
        for later in buffers[i + 1 : earlier.last + 1]:
            assert offsets[later] >= end or offsets[later] + later.footprint.end <= offsets[earlier]


@pytest.mark.parametrize("cls", [attention.SelfAttention, attention.ScaledQueries])
def test_attention_does_not_end_a_sequence(cls, monkeypatch):
    block = agrikern.accelerate(randomized(cls(32)).eval())
    first, second = map(channels_last, torch.randn(2, 2, 32, 5, 6))
    expected = plain(block, second)
    block(first)
    runs = []
    run_sequence = native.run_sequence
    monkeypatch.setattr(native, "run_sequence", lambda *args: runs.append(run_sequence(*args)))
    monkeypatch.delattr(native, "call")
    assert error(block(second), expected) < 1e-5
    assert len(runs) == 1
