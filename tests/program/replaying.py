"""What the tests of replay share."""

import copy

import torch
from torch import nn

import agrikern
from tests.program.loops import trained
from tests.support import randomized
from tests.swap import host

STEPS = 7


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


class Wrapper(nn.Module):
    def __init__(self, *members):
        super().__init__()
        self.members = nn.Sequential(*members)

    def forward(self, x):
        return self.members(x)
