import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from agrikern.ops.dot_product import dot_product_attention
from agrikern.runtime import native
from tests.support import error, use_threads

counts = st.sampled_from([1, 5, 16, 49, 64, 130])


def expected(q, k, v, scale):
    return (q.double() @ k.double().mT * scale).softmax(-1) @ v.double()


def check_attention(draw):
    queries, keys, depth, value_depth = (draw(counts) for _ in range(4))
    sizes = [(queries, depth), (keys, depth), (keys, value_depth), (queries, value_depth)]
    tensors = [torch.randn(2, 3, *size) for size in sizes]
    if draw(st.booleans()):
        tensors = [x.mT.contiguous().mT for x in tensors]
    *inputs, upstream = (x.requires_grad_() for x in tensors)
    with pytest.MonkeyPatch.context() as patch, use_threads(draw(st.sampled_from([1, 2, 14]))):
        patch.delattr(F, "scaled_dot_product_attention")
        out = dot_product_attention(*inputs, scale=depth**-0.5)
        gradients = torch.autograd.grad(out, inputs, upstream)
        with torch.no_grad():
            assert torch.equal(dot_product_attention(*inputs, scale=depth**-0.5), out)
    exact = expected(*inputs, depth**-0.5)
    assert error(out, exact) < 2e-6
    exact_gradients = torch.autograd.grad(exact, inputs, upstream.double())
    judged = slice(None) if keys > 1 else slice(2, None)  # one key leaves q and k no gradient
    assert error(gradients[judged], exact_gradients[judged]) < 1e-5


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from(native.levels()))
def test_the_kernels_on_any_shape(data, level):
    with native.use_level(level):
        check_attention(data.draw)


@pytest.mark.usefixtures("level")
def test_large_scores_stay_finite_and_nan_spreads_along_its_row():
    q, k, v = torch.randn(3, 1, 1, 21, 8)
    q[0, 0, 3, 0] = torch.nan
    out = dot_product_attention(1e4 * q, k, v, scale=1.0)
    torch.testing.assert_close(out, expected(1e4 * q, k, v, 1.0).float(), equal_nan=True)


def test_the_result_may_be_changed_in_place_and_its_gradient_broadcast():
    q, k, v = (torch.randn(1, 2, 7, depth, requires_grad=True) for depth in (4, 4, 8))
    results = dot_product_attention(q, k, v, scale=0.5), expected(q, k, v, 0.5)
    assert error(*(torch.autograd.grad(y.add_(1).sum(), (q, k, v)) for y in results)) < 1e-5


def test_a_second_derivative_is_refused():
    q, k, v = torch.randn(3, 1, 2, 7, 4, requires_grad=True)
    y = dot_product_attention(q, k, v, scale=0.5)
    (grad,) = torch.autograd.grad(y.square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot differentiate twice"):
        grad.sum().backward()
