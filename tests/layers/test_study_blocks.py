"""BoTNet at any size, and HorNet's, EVC's and NAM's hard cases."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import agrikern
from agrikern import layers, ops
from agrikern.timing.clock import peak_bytes
from tests.support import channels_last, error, kernels_run, randomized
from tests.swap import studies

each_backend = pytest.mark.parametrize("backend", ["auto", "reference"])


@each_backend
@pytest.mark.parametrize("size", [(20, 17), (8, 8), (21, 21), (12, 21), (21, 12), (1, 1)])
def test_attention_clamps_offsets_past_its_tables(size, backend):
    ours = randomized(layers.MHSA(16, width=17, height=20, position="relative"))
    paper = studies.PaperHeads(16, size)
    convs = ours.query, ours.key, ours.value
    paper.qkv.weight.data = torch.cat([conv.weight for conv in convs])
    paper.qkv.bias = nn.Parameter(torch.cat([conv.bias for conv in convs]))
    for name, table, side in (
        ("down", ours.rel_height, size[0]),
        ("across", ours.rel_width, size[1]),
    ):
        reach = len(table) // 2
        getattr(paper, name).data = table[torch.arange(1 - side, side).clamp(-reach, reach) + reach]
    x, parameters = torch.randn(2, 16, *size), list(map(id, ours.parameters()))
    with agrikern.use_backend(backend):
        assert error(ours(x), paper(x)) < 1e-5
    assert list(map(id, ours.parameters())) == parameters


@pytest.mark.parametrize("size", [(256, 256), (672, 672), (384, 672)])
def test_leaf_detector_at_any_size(size):
    rows, _ = agrikern.freeze(agrikern.models.create("yolov5s-leaf"))(torch.rand(1, 3, *size))
    assert rows.shape == (1, 63 * size[0] * size[1] // 1024, 9)


def check_far_codewords(device):
    x = torch.full((1, 256, 2, 2), 20.0, device=device).half().requires_grad_()
    encoded = ops.soft_encoding(x, x.new_zeros(64, 256), x.new_full((64,), -0.5))
    assert torch.equal(encoded, torch.full_like(encoded, 1.25))
    assert torch.autograd.grad(encoded.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_encoding_distances_past_the_range_of_fp16(device):
    check_far_codewords(device)


@each_backend
def test_encoding_never_holds_pixels_by_codewords_by_channels(backend):
    block, x = layers.Encoding(256), channels_last(torch.randn(16, 256, 40, 40)).requires_grad_()
    saved, budget = {}, 4 * 16 * 1600 * (256 + 64)

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with agrikern.use_backend(backend):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            block(x)
        assert sum(saved.values()) < 1.5 * budget
        assert peak_bytes(lambda: block(x).sum().backward(), x.device) < 6 * budget  # of 51


@each_backend
@pytest.mark.parametrize("how", ["cast", "autocast", "frozen"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gating_products_past_the_range_of_fp16(how, backend, device):
    block = randomized(layers.GnConv(32)).to(device).requires_grad_(False)
    block.proj_out.weight.mul_(1e-3)
    x, products = 8 * torch.randn(1, 32, 7, 7, device=device).half(), []
    watched = agrikern.restore(copy.deepcopy(block))
    watched.proj_out.register_forward_pre_hook(lambda _, args: products.append(args[0]))
    expected = watched(x.float())
    assert products[0].abs().max() > 65504 > expected.abs().max()
    with (
        agrikern.use_backend(backend),
        torch.autocast(device, torch.half, enabled=how == "autocast"),
    ):
        result = {
            "cast": copy.deepcopy(block).half(),
            "autocast": block,
            "frozen": agrikern.freeze(block, torch.half),
        }[how](x)
    assert result.dtype is torch.half
    assert error(result, expected) < 1e-2


def test_drop_path_keeps_or_drops_each_image():
    block, x = randomized(layers.HorBlock(16, drop_path=0.5)), torch.randn(1, 16, 3, 3)
    results = block(x.expand(64, -1, -1, -1)).flatten(1).round(decimals=3).unique(dim=0)
    assert 4 <= len(results) < 16
    assert any(torch.allclose(y, x.flatten(), atol=1e-3) for y in results)


@each_backend
@pytest.mark.parametrize(
    ("scales", "shares"), [((-1.0, 3.0), (0.25, 0.75)), ((0.0, 0.0), (0.0, 0.0))]
)
def test_nam_shares(scales, shares, backend):
    block, x = layers.NAM(2).eval(), channels_last(torch.randn(1, 2, 3, 3))
    block.bn2.weight.data = torch.tensor(scales)
    with agrikern.use_backend(backend):
        assert (
            error(block(x), x * (block.bn2(x) * torch.tensor(shares)[:, None, None]).sigmoid())
            < 1e-6
        )


def test_nam_runs_in_the_epilogue_of_the_row_before():
    model, x = randomized(agrikern.models.create("yolov7-wheat")).eval(), torch.rand(1, 3, 64, 64)
    for runner in (model, agrikern.freeze(model)):
        with torch.no_grad(), kernels_run() as ran:
            runner(x)
        assert "nam_gate" not in ran
    with kernels_run() as ran:
        model(x)
    assert ran.count("nam_gate") == 5


@pytest.mark.parametrize("size", [7, 11])
def test_wide_conv_of_an_upsampled_map_runs_on_the_coarse_one(size):
    x, weight = torch.randn(1, 3, 4, 5).double(), torch.randn(2, 3, size, size).double()
    with torch.profiler.profile(record_shapes=True) as profile:
        y = ops.conv_bn_act(ops.Source(x, upsample=True), weight, padding=size // 2)
    assert [e.input_shapes[0] for e in profile.events() if e.name == "aten::conv2d"] == [
        [1, 3, 4, 5]
    ]
    assert error(y, F.conv2d(F.interpolate(x, scale_factor=2), weight, padding=size // 2)) < 1e-12
