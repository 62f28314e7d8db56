import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from agrikern.ops.dot_product import dot_product_attention
from agrikern.runtime import native
from tests.support import error

counts = st.sampled_from([1, 5, 16, 49, 64, 130])


def expected(q, k, v, scale):
    return (q.double() @ k.double().mT * scale).softmax(-1) @ v.double()


@settings(max_examples=80, derandomize=True, deadline=None)
@given(counts, counts, counts, counts, st.booleans(), st.sampled_from(native.levels()))
def test_the_kernel_on_any_shape(queries, keys, depth, value_depth, is_turned, level):
    sizes = [(queries, depth), (keys, depth), (keys, value_depth)]
    q, k, v = (torch.randn(2, 3, *size) for size in sizes)
    if is_turned:
        q, k, v = (x.mT.contiguous().mT for x in (q, k, v))
    with pytest.MonkeyPatch.context() as patch, native.use_level(level):
        patch.delattr(F, "scaled_dot_product_attention")
        out = dot_product_attention(q, k, v, scale=depth**-0.5)
    assert error(out, expected(q, k, v, depth**-0.5)) < 2e-6


@pytest.mark.usefixtures("level")
def test_large_scores_stay_finite_and_nan_spreads_along_its_row():
    q, k, v = torch.randn(3, 1, 1, 21, 8)
    q[0, 0, 3, 0] = torch.nan
    out = dot_product_attention(1e4 * q, k, v, scale=1.0)
    torch.testing.assert_close(out, expected(1e4 * q, k, v, 1.0).float(), equal_nan=True)


def test_gradients_come_from_pytorch():
    q, k, v = (torch.randn(1, 2, 7, depth, requires_grad=True) for depth in (4, 4, 8))
    results = dot_product_attention(q, k, v, scale=0.5), expected(q, k, v, 0.5)
    assert error(*(torch.autograd.grad(y.square().sum(), (q, k, v)) for y in results)) < 1e-5
