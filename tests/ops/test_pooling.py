"""Ties send the gradient where PyTorch sends it. Flat borders and ReLU make them routine."""

import pytest
import torch

from agrikern import ops, use_backend

POOLS = {
    "cascade": lambda x: ops.pyramid_pool(x, (5, 5, 5), cascade=True),
    "direct": lambda x: ops.pyramid_pool(x, (5, 9, 13)),
    "2x2": ops.max_pool_2x2,
}


def check_ties(pool, device):
    x = torch.randint(0, 3, (2, 20, 11, 14), device=device).float()
    x[0, 0, 4, 4], x[1, 1] = torch.nan, -torch.inf
    x.requires_grad_()
    y = pool(x)
    with use_backend("reference"):
        expected = pool(x)
    upstream = torch.randint_like(y, -4, 5)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(*(torch.autograd.grad(out, x, upstream)[0] for out in (y, expected)))


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_ties(pool):
    check_ties(pool, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_ties_on_a_card(pool):
    check_ties(pool, "cuda")
