"""Which parts of a model are captured together, and what other code sees between them."""

import copy

import pytest
import torch
from torch import nn

import agrikern
from agrikern import layers
from tests.program.loops import loss_of, one_pass
from tests.program.replaying import STEPS, Wrapper, assert_replay_changes_nothing, network
from tests.support import error, randomized
from tests.swap import host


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
