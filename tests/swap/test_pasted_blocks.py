"""Each variant is recognised by what it computes, and each look-alike is left alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import agrikern
from agrikern import layers
from agrikern.parity import rule
from tests.support import error, kernels_run, randomized
from tests.swap import attention, pasted, studies

C = 24
VARIANTS = {
    "fork-cbam": ("cbam", 0, lambda: pasted.ForkCBAM(C)),
    "cbam-block": ("cbam", 0, lambda: pasted.ForkCBAM(C, bias=True, max_first=True)),
    "cbam-amax-pool": ("cbam", 0, lambda: pasted.ForkCBAM(C, maximum=pasted.global_amax)),
    "cbam-amax-channels": ("cbam", 0, lambda: pasted.ForkCBAM(C, size=3, use_amax=True)),
    "official-cbam": (
        "cbam",
        0,
        lambda: pasted.LinearCBAM(
            C, nn.ReLU(), max_first=True, norm=nn.BatchNorm2d(1, momentum=0.01)
        ),
    ),
    "leaky-cbam": (
        "cbam",
        0,
        lambda: pasted.LinearCBAM(C, nn.LeakyReLU(0.1, inplace=True), bias=True),
    ),
    "mean-only-cbam": ("cbam", 0, lambda: pasted.MeanOnlyCBAM(C)),
    "se": ("se", 0, lambda: pasted.Squeeze(C, nn.Sigmoid())),
    "se-hard": ("se", 0, lambda: pasted.Squeeze(C, nn.Hardsigmoid(), bias=True)),
    "se-mobile": ("se", 0, lambda: pasted.Squeeze(C, pasted.mobile_sigmoid, bias=True)),
    "eca": ("eca", 0, lambda: attention.EfficientChannel(C)),
    "eca-by-views": ("eca", 0, lambda: attention.EfficientChannelByViews(C, 5, bias=True)),
    "coordinate": ("coordinate", 0, lambda: attention.Coordinate(C)),
    "coordinate-relu": ("coordinate", 0, lambda: attention.Coordinate(C, 5, nn.ReLU(), norm=False)),
    "coordinate-by-means": ("coordinate", 0, lambda: attention.CoordinateByMeans(C, C)),
    "criss-cross": ("criss_cross", 0, lambda: pasted.CrissCross(C)),
    "criss-cross-twice": ("criss_cross", 0, lambda: pasted.CrissCross(C, rounds=2)),
    "add-2": ("bifpn_sum", 2, lambda: pasted.Fusion(2, act=nn.SiLU(), tail=nn.Conv2d(C, 10, 1))),
    "add-relu": ("bifpn_sum", 3, lambda: pasted.Fusion(3, "relu", epsilon=1e-3)),
    "add-silu": ("bifpn_sum", 2, lambda: pasted.Fusion(2, "silu")),
    "add-softmax": ("bifpn_sum", 3, lambda: pasted.Fusion(3, "softmax", nn.ReLU())),
    "efficientdet": (
        "bifpn_sum",
        2,
        lambda: pasted.Fusion(
            2,
            "relu",
            nn.SiLU(),
            nn.Sequential(
                nn.Conv2d(C, C, 3, 1, 1, groups=C), nn.Conv2d(C, C, 1), nn.BatchNorm2d(C)
            ),
        ),
    ),
    "two-of-either": ("bifpn_sum", 2, lambda: pasted.TwoOrThree(C)),
    "three-of-either": ("bifpn_sum", 3, lambda: pasted.TwoOrThree(C)),
    "mmcv-sac": ("sac", 0, lambda: pasted.Switchable(C, C)),
    "fork-sac": ("sac", 0, lambda: pasted.Switchable(C, 17, stride=2, finish=True)),
    "ghost": ("ghost", 0, lambda: pasted.Ghost(C, 18)),
    "nam": ("nam", 0, lambda: studies.NormAttention(C)),
    "simam": ("simam", 0, studies.Energy),
    "simam-given-its-width": ("simam", 0, lambda: studies.Energy(C)),
    "fork-mhsa": ("mhsa", 0, lambda: studies.Heads(C)),
    "port-mhsa": ("mhsa", 0, lambda: studies.Heads(C, (7, 10), heads=3)),
    "fork-mhsa-with-positions": ("mhsa", 0, lambda: studies.CroppedHeads(C, (7, 10))),
    "paper-mhsa": ("mhsa", 0, lambda: studies.PaperHeads(C, (7, 10))),
    "gnconv": ("gnconv", 0, lambda: studies.Recursive(C, 4, s=1 / 3)),
    "horblock": ("horblock", 0, lambda: studies.Hor(C)),
    "encoding": ("encoding", 0, lambda: studies.Codebook(C)),
    "visual-center": ("visual_center", 0, lambda: studies.Center(C)),
    "light-mlp": ("light_mlp", 0, lambda: studies.Light(C)),
}


def draw(count, ties=False):
    maps = [torch.randn(2, C, 7, 10) for _ in range(count or 1)]
    maps = [x.round().index_fill(2, torch.tensor([3]), 0) for x in maps] if ties else maps
    return maps if count else maps[0]


@pytest.mark.parametrize(("kind", "count", "make"), VARIANTS.values(), ids=VARIANTS)
def test_variant_is_fused_and_keeps_its_result(kind, count, make):
    block = agrikern.accelerate(randomized(make()))
    report = agrikern.explain(block)
    assert report.accelerated.get("") == kind, report
    assert not report.skipped
    for mode in ("inference", "training"):
        with kernels_run() as ran:
            verdict = rule.check(block, [draw(count, ties=True)], rule.Setting(mode=mode))
        assert verdict.passed, str(verdict.worst)
        assert ran
    x = draw(count)
    with agrikern.use_backend("reference"):
        expected = block.eval()(x)
    assert error(agrikern.freeze(block)(x), expected) < 1e-5


@pytest.mark.parametrize(("count", "make"), [v[1:] for v in VARIANTS.values()], ids=VARIANTS)
def test_autocast_gives_the_dtype_that_it_gave(count, make):
    block = agrikern.accelerate(randomized(make()))
    x = [m.bfloat16() for m in draw(count)] if count else draw(0).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        result = block(x)
        expected = agrikern.restore(block)(x)
    assert result.dtype == expected.dtype
    assert error(result, expected) < 0.1


class OtherwiseWhenLarge(pasted.ForkCBAM):
    def forward(self, x):
        return x if x.shape[2] > 100 else super().forward(x)


class CoordinateWithResidual(attention.Coordinate):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pasted.ForkCBAM(C, act=nn.ReLU6()),
        lambda: pasted.ForkCBAM(C, act=nn.SiLU()),
        lambda: OtherwiseWhenLarge(C),
        lambda: pasted.ChannelHalf(C, 4, nn.ReLU(), pasted.global_amax),
        lambda: attention.EfficientChannel(C, padding_mode="circular"),
        lambda: attention.EfficientChannel(C, padding=2, dilation=2),
        lambda: attention.EfficientChannel(C, gate=nn.Hardsigmoid()),
        lambda: CoordinateWithResidual(C),
        lambda: attention.Coordinate(C, act=nn.Hardtanh(0, 1000)),
        lambda: attention.Coordinate(C, act=lambda u: u * (u + 3).relu() / 6),
        lambda: attention.Coordinate(C, act=lambda u: u * F.hardtanh(u + 3, 0, 7) / 6),
        lambda: attention.Coordinate(C, act=lambda u: u * torch.sigmoid(1.702 * u)),
        lambda: pasted.CrissCross(C, masked=False),
        lambda: pasted.Fusion(2, "clamped"),
        lambda: pasted.Switchable(C, C, rate=2),
        lambda: studies.NormAttention(C, detached=False),
        lambda: studies.Energy(lost=0),
        lambda: studies.Hor(C, nn.GELU("tanh")),
        lambda: studies.Codebook(C, power=4),
    ],
)
def test_look_alike_is_not_taken_for_a_known_block(make):
    assert agrikern.explain(agrikern.accelerate(make())).accelerated.get("") in (None, "inlined")


def test_mask_built_with_cuda_is_recognised_without_a_gpu():
    block = agrikern.accelerate(pasted.CrissCross(C, on_gpu=True))
    assert agrikern.explain(block).accelerated == {"": "criss_cross"}


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.channel_attention, "act", nn.Tanh()),
        lambda block: setattr(block.spatial_attention, "max_first", True),
        lambda block: block.spatial_attention.conv.register_forward_hook(lambda _, __, y: -y),
    ],
)
def test_change_deep_inside_after_the_proof(change):
    block, x = agrikern.accelerate(randomized(pasted.ForkCBAM(C))), draw(0)
    before = block(x)
    change(block)
    result = block(x)
    assert error(result, before) > 1e-3
    assert error(result, agrikern.restore(block)(x)) < 1e-5


@pytest.mark.parametrize(
    ("weights", "with_relu", "without"),
    [
        ((1, 1), 2.99985, 2.99985),
        ((-1, 2), 3.9998, 5.9994),
        ((-1, -1), 0, 3.00015),
        ((1, -1), 1.9998, -20_000),
    ],
)
def test_bifpn_keeps_its_normalisation(weights, with_relu, without):
    maps = [torch.full((1, 3, 2, 2), value) for value in (2.0, 4.0)]
    for shares, expected in (("relu", with_relu), ("linear", without)):
        block = agrikern.accelerate(pasted.Fusion(2, shares))
        block.w.data = torch.tensor(weights).float()
        with kernels_run() as ran:
            assert block(maps).unique().item() == pytest.approx(expected, rel=3e-6)
        assert ran == ["bifpn"]


def test_sum_that_broadcasts_runs_the_original():
    block, maps = (
        agrikern.accelerate(pasted.TwoOrThree(C).eval()),
        [draw(0), torch.randn(2, C, 1, 1)],
    )
    assert error(block(maps), agrikern.restore(copy.deepcopy(block))(maps)) < 1e-5


@pytest.mark.parametrize("shares", ["linear", "relu", "softmax"])
def test_weighted_concat_goes_into_the_next_conv(shares):
    model = agrikern.models.create("yolov5s-obstacle").eval()
    theirs = pasted.Fusion(3, shares, concat=True)
    theirs.i, theirs.f, model.model[20] = 20, model.model[20].f, theirs
    agrikern.accelerate(randomized(model))
    x = torch.rand(1, 3, 64, 96)
    assert agrikern.explain(model).accelerated["model.20"] == "bifpn_concat"
    with torch.profiler.profile(record_shapes=True) as profile, torch.no_grad():
        result = model(x)
    assert not [
        e for e in profile.events() if e.name == "aten::mul" and [1, 256, 4, 6] in e.input_shapes
    ]
    assert error(result, agrikern.restore(model)(x)) < 1e-4


@pytest.mark.parametrize(
    ("ours", "theirs", "count"),
    [
        (lambda: layers.CBAM(C, reduction=6), lambda: pasted.ForkCBAM(C), 0),
        (lambda: layers.SE(C, 6), lambda: pasted.Squeeze(C, nn.Sigmoid()), 0),
        (lambda: layers.ECA(C, 5), lambda: attention.EfficientChannel(C, 5), 0),
        (lambda: layers.CoordAtt(C, C, 2), lambda: attention.Coordinate(C, 12), 0),
        (lambda: layers.CrissCrossAttention(C, 2), lambda: pasted.CrissCross(C, rounds=2), 0),
        (lambda: layers.SAC(C, 8, 3, 1, 1), lambda: pasted.Switchable(C, 8), 0),
        (lambda: layers.SAConv2d(C, 8, 3, 2), lambda: pasted.Switchable(C, 8, 2, finish=True), 0),
        (
            lambda: layers.BiFPN_Add2(C, 8),
            lambda: pasted.Fusion(2, act=nn.SiLU(), tail=nn.Conv2d(C, 8, 1)),
            2,
        ),
        (layers.BiFPN_Concat3, lambda: pasted.Fusion(3, concat=True), 3),
        (lambda: layers.NAM(C), lambda: studies.NormAttention(C), 0),
        (layers.SimAM, studies.Energy, 0),
        (lambda: layers.MHSA(C), lambda: studies.Heads(C), 0),
        (lambda: layers.HorBlock(C, order=3), lambda: studies.Hor(C), 0),
        (lambda: layers.Encoding(C), lambda: studies.Codebook(C), 0),
    ],
)
def test_our_layers_have_the_usual_keys_and_results(ours, theirs, count):
    ours, theirs, x = ours(), randomized(theirs()), draw(count)
    ours.load_state_dict(theirs.state_dict())
    assert error(ours(x), theirs(x)) < 1e-5
    assert error(agrikern.restore(ours)(x), theirs(x)) < 1e-5
