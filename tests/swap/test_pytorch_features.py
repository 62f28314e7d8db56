"""Parts of PyTorch that a fused model must honour, or refuse aloud."""

import gc
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import functional
from torch.nn.utils import prune

import agrikern
from agrikern import layers
from agrikern.swap.watch import accelerating
from tests.support import error, kernels_run, randomized


class Net(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)
        self.bn = nn.BatchNorm2d(8)
        self.head = head

    def forward(self, x):
        return self.head(self.bn(self.conv(x)))


@pytest.fixture
def x():
    return torch.rand(2, 3, 8, 8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make_head",
    [lambda: nn.LazyLinear(2), lambda: torch.jit.script(nn.Sequential(nn.ReLU()))],
    ids=["lazy", "scripted"],
)
def test_lazy_and_scripted_children(make_head, x):
    model = Net(make_head())
    with accelerating(report=agrikern.explain), kernels_run() as ran:
        results = [model(x), model(x)]
    assert "conv" in ran
    assert error(results, [agrikern.restore(model)(x)] * 2) < 1e-5


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_class_that_was_accelerated_can_still_be_scripted(x):
    model = agrikern.accelerate(Net(nn.ReLU())).eval()
    assert error(torch.jit.script(model)(x), model(x)) < 1e-5


def test_pruned_model_freezes(x):
    model = Net(nn.ReLU()).eval()
    prune.l1_unstructured(model.conv, "weight", 0.5)
    assert error(agrikern.freeze(model)(x), model(x)) < 1e-5


def test_vectorized_jacobian(x):
    model = randomized(Net(nn.SiLU())).eval()

    def jacobian():
        return functional.jacobian(lambda t: model(t).mean((0, 2, 3)), x, vectorize=True)

    expected = jacobian()
    agrikern.accelerate(model)
    assert error(jacobian(), expected) < 1e-5


def gradient_penalty(model, x):
    y = model(x.requires_grad_())
    (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (y.mean() + grad.square().sum()).backward()


@pytest.mark.parametrize(
    "differentiate",
    [
        gradient_penalty,
        lambda model, x: functional.hvp(lambda t: model(t).square().sum(), x, x),
        lambda model, x: functional.jvp(model, x, x),
    ],
)
def test_second_derivatives_raise(differentiate, x):
    with pytest.raises(RuntimeError, match="differentiate twice"):
        differentiate(layers.Conv(3, 8, 3), x)


def test_hook_added_inside_a_frozen_model_is_called(x):
    model = randomized(layers.C3(3, 8)).eval()
    frozen = agrikern.freeze(model)
    frozen(x)
    for block in (model, frozen.model):
        block.cv1.conv.register_forward_hook(lambda _, __, z: -z)
    assert error(frozen(x), agrikern.restore(model)(x)) < 1e-5


def test_hook_that_reaches_its_model_does_not_leak_it(x):
    model = layers.C3(3, 8)
    model.cv1.register_forward_hook(lambda *_, owner=model: None)
    model(x)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_first_call_keeps_no_frame_of_its_caller_alive(x):
    class Unseen(Net):
        def forward(self, x):
            return self.conv(x).sin()

    def call():
        local = x.clone()
        agrikern.accelerate(Unseen(None))(local)
        return weakref.ref(local)

    gc.disable()
    try:
        assert call()() is None
    finally:
        gc.enable()


def test_ddp_finds_gradients_with_their_weights_strides(tmp_path):
    model = agrikern.models.create("yolov5n")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/meet", rank=0, world_size=1)
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            levels = nn.parallel.DistributedDataParallel(model)(torch.rand(2, 3, 64, 64))
            sum(level.sum() for level in levels).backward()
    finally:
        torch.set_warn_always(False)
        dist.destroy_process_group()
    assert not [warning for warning in said if "strides" in str(warning.message)]
