"""Half-precision overflow, ties and determinism in the attention blocks and SAC."""

import pytest
import torch

import agrikern
from agrikern import layers, ops
from tests.support import channels_last, error, kernels_run, randomized, use_threads

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])

LARGE_LOGITS = [
    ((2, 3), [2.5, 2.75, 3.0, 4.0, 4.25, 4.5]),  # the pixel itself counts once
    ((1, 4), [2.5] * 4),
    ((4, 1), [2.5] * 4),
]


def check_large_logits(size, expected, dtype, device):
    q = torch.full((1, 8, *size), 100.0, dtype=dtype, device=device, requires_grad=True)
    v = (
        torch.arange(1.0, len(expected) + 1, dtype=dtype, device=device)
        .view(1, 1, *size)
        .requires_grad_()
    )
    y = ops.criss_cross_attention(q, q, v, torch.ones((), device=device))
    assert y.flatten().tolist() == pytest.approx(expected, abs=1e-6)
    assert all(g.isfinite().all() for g in torch.autograd.grad(y.sum(), (q, v)))


@each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("size", "expected"), LARGE_LOGITS)
def test_logits_past_the_range_of_fp16(size, expected, dtype, device):
    check_large_logits(size, expected, dtype, device)


@each_device
@each_half
def test_sac_with_a_constant_filter(dtype, device):
    block = layers.SAC(8, 8, 3, 1, 1).to(device, dtype)
    torch.nn.init.constant_(block.weight, 0.3)
    x = torch.randn(2, 8, 5, 5, device=device, dtype=dtype, requires_grad=True)
    y = block(x)
    y.mean().backward()
    assert y.abs().max() < 1e-3
    assert all(t.grad.isfinite().all() for t in (x, block.weight, block.weight_diff))


def check_gate_ties(shared, device):
    """With a map of ones, every pixel and every channel is a maximum."""
    x = torch.ones(1, 4, 2, 2, device=device, requires_grad=True)
    channel = ops.ChannelGate(torch.full((4, 4), 0.1, device=device), share_ties=shared)
    spatial = ops.SpatialGate(torch.ones(1, 2, 1, 1, device=device), share_ties=shared)
    with kernels_run() as ran:
        (grad,) = torch.autograd.grad(ops.cbam(x, channel, spatial).sum(), x)
    with agrikern.use_backend("reference"):
        (expected,) = torch.autograd.grad(ops.cbam(x, channel, spatial).sum(), x)
    assert ran == ["gates"]
    assert error(grad, expected) < 1e-5
    first_pixel, first_channel = (
        (grad[0, 1, 0, 0] - grad[0, 1, 1, 1]),
        (grad[0, 0, 1, 1] - grad[0, 1, 1, 1]),
    )
    assert all(
        abs(extra) < 1e-6 if shared else extra > 0.1 for extra in (first_pixel, first_channel)
    )


@each_device
@pytest.mark.parametrize("shared", [False, True])
def test_gate_ties(shared, device):
    check_gate_ties(shared, device)


@each_device
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.CBAM(64),
        lambda: layers.CrissCrossAttention(64),
        lambda: layers.SAConv2d(64, 64, 3, 2),
        lambda: layers.C3Ghost(64, 64),
    ],
    ids=["cbam", "criss-cross", "sac", "ghost"],
)
def test_repeats_bit_for_bit_in_deterministic_mode(make, backend, device):
    torch.use_deterministic_algorithms(True)
    block, x = (
        randomized(make()).to(device),
        torch.randn(4, 64, 20, 20, device=device, requires_grad=True),
    )

    def gradients():
        with agrikern.use_backend(backend):
            return torch.autograd.grad(
                block(x).square().sum(), [x, *(p for p in block.parameters() if p.requires_grad)]
            )

    assert all(map(torch.equal, gradients(), gradients()))


@pytest.mark.parametrize(("make", "op"), [(layers.ECA, "eca"), (layers.CoordAtt, "coordinate")])
@pytest.mark.parametrize("size", [(2, 37, 29), (1, 2, 1100)], ids=["bands", "two-rows"])
@pytest.mark.parametrize("needs_grad_x", [False, True])
def test_threads_share_the_sums_over_one_image(make, op, size, needs_grad_x):
    block = randomized(make(70)).eval()
    x = channels_last(torch.randn(size[0], 70, *size[1:])).requires_grad_(needs_grad_x)
    leaves = [leaf for leaf in (x, *block.parameters()) if leaf.requires_grad]

    def results():
        y = block(x)
        return y, *torch.autograd.grad(y.square().sum(), leaves)

    with agrikern.use_backend("reference"):
        expected = results()
    with use_threads(5):
        with kernels_run() as ran:
            first = results()
        second = results()
    assert op in ran
    assert error(first, expected) < 1e-5
    assert all(map(torch.equal, first, second))
