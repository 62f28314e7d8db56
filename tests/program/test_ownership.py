"""Backward writes over maps that only it holds, and over no others."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn

import agrikern
from agrikern import layers
from tests.support import channels_last, error, randomized


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = layers.Conv(8, 8, 1)
        self.b = layers.Conv(8, 8, 3)
        self.c = layers.Conv(8, 8, 1)


class Chain(Three):
    def forward(self, x):
        return self.c(self.b(self.a(x)))


class Residual(Three):
    def forward(self, x):
        return self.c(self.a(x) + self.b(x))


class SumAtTheEnd(Three):
    def forward(self, x):
        return self.a(x) + self.c(self.b(x))


class SumOfTwoThatAreReadAgain(Three):
    def forward(self, x):
        y = self.a(x)
        z = self.b(y)
        return y + z, self.c(y) * self.c(z)


class ReadTwiceByOneConv(Three):
    def __init__(self):
        super().__init__()
        self.c = layers.Conv(16, 8, 1)

    def forward(self, x):
        y = self.b(self.a(x))
        return self.c(torch.cat((y, y), 1))


class Returned(Three):
    def forward(self, x):
        y = self.a(x)
        return y, self.c(self.b(y))


class Ghosts(Three):
    def __init__(self):
        super().__init__()
        self.b = layers.GhostConv(8, 8)

    forward = Chain.forward


BLOCKS = (
    Chain,
    Residual,
    SumAtTheEnd,
    SumOfTwoThatAreReadAgain,
    ReadTwiceByOneConv,
    Returned,
    Ghosts,
)


@pytest.mark.parametrize("used", [slice(1), slice(None)], ids=["first-output", "all-outputs"])
@pytest.mark.parametrize("cls", BLOCKS)
def test_two_backward_passes_are_right_and_change_nothing_of_the_callers(cls, used):
    block = agrikern.accelerate(randomized(cls()))
    x = channels_last(torch.randn(2, 8, 6, 5)).requires_grad_()
    upstream = channels_last(torch.randn(2, 8, 6, 5))
    before = [x.clone(), upstream.clone()]

    def gradients(block):
        result = block(x)
        outputs = (result if isinstance(result, tuple) else (result,))[used]
        leaves = [x, *block.parameters()]
        options = {"retain_graph": True, "materialize_grads": True}
        given = [upstream] * len(outputs)
        return [torch.autograd.grad(outputs, leaves, given, **options) for _ in range(2)], outputs

    with agrikern.use_backend("reference"):
        expected = gradients(copy.deepcopy(block))
    assert error(gradients(block), expected) < 1e-4
    assert all(map(torch.equal, (x, upstream), before))


def test_a_gradient_that_a_hook_keeps_stays_whole():
    block = agrikern.accelerate(randomized(Chain()))
    kept = []

    def keep_gradient(module, inputs, y):
        y.register_hook(lambda grad: kept.extend((grad, grad.clone())))

    block.b.register_forward_hook(keep_gradient)
    block(channels_last(torch.randn(2, 8, 6, 5))).square().sum().backward()
    assert torch.equal(*kept)


def test_backward_allocates_one_map_for_each_inner_layer():
    block = agrikern.accelerate(randomized(Chain()))
    x = channels_last(torch.randn(2, 8, 6, 5))
    shapes = []

    def counted(shape, *args, allocate=torch.empty_strided, **options):
        shapes.append(tuple(shape))
        return allocate(shape, *args, **options)

    with patch.object(torch, "empty_strided", counted):
        y = block(x)
        shapes.clear()
        y.backward(torch.ones_like(y))
    # The last layer's gradient of z, and the inputs of the last two.
    assert shapes.count(x.shape) == 3
