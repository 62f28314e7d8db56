import pytest
import torch
from torch import nn
from torch.testing import assert_close

from agrikern.ops import Norm, batch_norm_act
from tests.support import channels_last

pytestmark = pytest.mark.usefixtures("level")


def norm(channels):
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def near(result, values, tolerance=2e-6):
    assert_close(result.flatten(), torch.tensor(values), atol=tolerance, rtol=0)


def test_training_on_two_values():
    bn = norm(1)
    near(
        batch_norm_act(torch.tensor([1.0, 3.0]).view(2, 1, 1, 1), Norm.of(bn), "silu"),
        [-0.268905, 0.730595],
    )
    near(bn.running_mean, [0.06])
    near(bn.running_var, [1.03])
    assert bn.num_batches_tracked == 1


def test_eval_with_negative_and_zero_scales():
    bn = norm(3).eval()
    bn.weight.data = torch.tensor([-1.0, 0.0, 1.0])
    y = batch_norm_act(torch.full((1, 3, 1, 1), 2.0), Norm.of(bn), "silu")
    y.sum().backward()
    near(y, [-0.238497, 0.0, 1.760504])
    near(bn.weight.grad, [-0.181378, 0.9995, 2.180378])


def test_large_mean_does_not_cancel_the_variance():
    signs = torch.tensor([1.0, -1.0]).repeat(2048)
    y = batch_norm_act((1000 + 0.125 * signs).view(1, 1, 64, 64), Norm.of(norm(1)))
    near(y, (0.96946 * signs).tolist(), 1e-5)


def test_one_value_per_channel_raises_in_training():
    bn = norm(4)
    with pytest.raises(ValueError, match="Expected more than 1 value per channel"):
        batch_norm_act(torch.rand(1, 4, 1, 1), Norm.of(bn))
    assert bn.num_batches_tracked == 0


def test_silu_over_the_whole_range():
    x = torch.cat([torch.linspace(-110, 110, 4001), torch.tensor([-3e38, -1e20, 1e20, 3e38])])
    y = batch_norm_act(x.view(1, -1, 1, 1), None, "silu").flatten()
    assert_close(y.double(), nn.functional.silu(x.double()), rtol=1e-5, atol=1e-35)


def test_bfloat16_rounds_to_nearest_even():
    x, residual = (channels_last(torch.randn(2, 37, 9, 9).bfloat16()) for _ in range(2))
    assert torch.equal(batch_norm_act(x, None, None, residual), x + residual)
