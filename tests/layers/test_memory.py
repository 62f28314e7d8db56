"""Backward rebuilds each layer's input, and no caller can tell."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import agrikern
from agrikern import layers
from agrikern.runtime import native
from agrikern.timing.clock import peak_bytes
from tests.support import channels_last, error, randomized


def kept_bytes(run):
    """What is still allocated after a forward pass, while its graph lives."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        outputs = run()
    del outputs
    return sum(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]")


@pytest.mark.parametrize("name", ["yolov5n", "yolov5s-obstacle", "yolov7-tiny"])
def test_training_keeps_under_half_of_what_eager_keeps(name):
    model, x = agrikern.models.create(name, 1), torch.rand(2, 3, 256, 256)
    model(x)
    ours = kept_bytes(lambda: model(x))
    assert 0 < ours < kept_bytes(lambda: agrikern.restore(model)(x)) / 2


def test_checkpointing_still_drops_everything():
    block, x = layers.C3(32, 32, 3), channels_last(torch.rand(2, 32, 64, 64)).requires_grad_()
    block(x)
    assert kept_bytes(lambda: checkpoint(block, x, use_reentrant=False)) < 1.1 * x.nbytes


@pytest.mark.parametrize(
    "write", [lambda y: y.mul_(2), lambda y: y.data.mul_(2)], ids=["tracked", "data"]
)
def test_output_that_a_hook_changes_is_not_rebuilt(write):
    def gradient(block):
        block.cv1.register_forward_hook(lambda _, __, y: (write(y), None)[1])
        return torch.autograd.grad(block(x).square().sum(), block.cv2.conv.weight)

    block, x = randomized(layers.Bottleneck(8, 8)), channels_last(torch.randn(2, 8, 5, 5))
    assert error(gradient(copy.deepcopy(block)), gradient(agrikern.restore(block))) < 1e-5


def test_change_between_the_passes_still_raises():
    block, x = layers.Bottleneck(8, 8), channels_last(torch.randn(2, 8, 5, 5))
    for tensor in (x, block.cv2.conv.weight, block.cv1.bn.weight):
        y = block(x)
        with torch.no_grad():
            tensor.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_output_is_an_ordinary_tensor():
    y = layers.Conv(4, 8)(channels_last(torch.randn(2, 4, 5, 5)))
    assert not vars(y)
    assert torch.equal(pickle.loads(pickle.dumps(y)), y)


def test_growing_the_scratch_frees_the_old_one_first():
    x, weight = channels_last(torch.rand(1, 256, 32, 32)), torch.rand(256, 256, 3, 3)
    peak = peak_bytes(lambda: agrikern.ops.conv_bn_act(x, weight, padding=1), x.device)
    scratch = native._scratch.size + native._worker_scratch.size
    assert scratch <= peak <= scratch + 1.01 * x.nbytes
