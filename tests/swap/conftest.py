import pytest
import torch

from tests.support import randomized
from tests.swap import host


@pytest.fixture
def model():
    return randomized(host.Model()).eval()


@pytest.fixture
def image():
    return torch.randn(2, 3, 40, 56)
