from contextlib import nullcontext

import pytest
import torch

import agrikern
from tests.program.graphs import counted_graphs
from tests.program.replaying import STEPS


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On a card, calls that are not replayed must run the same kernels as those that are."""
    with agrikern.use_backend("gpu") if request.param == "cuda" else nullcontext():
        yield request.param


@pytest.fixture
def graphs(device):
    with counted_graphs(device) as counts:
        yield counts


@pytest.fixture
def images(device):
    return torch.randn(STEPS, 2, 3, 32, 40, device=device)
