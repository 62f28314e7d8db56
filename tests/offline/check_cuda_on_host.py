"""The CUDA sources on the host, with real barriers, under AddressSanitizer and UBSan."""

import copy
import shutil

import pytest
import torch

import agrikern
from agrikern import layers
from agrikern.ops import weight_cast
from agrikern.ops.depthwise import gpu as depthwise_gpu
from agrikern.ops.dispatch import GPU_DTYPES
from agrikern.parity import first_use, rule
from agrikern.program.passes import Options
from agrikern.runtime import cuda_cast, cuda_launch, triton_launch
from agrikern.testing.catalog import select
from tests.offline import cuda_host, emulation
from tests.offline.interpreter import _quick_interpreter  # noqa: F401
from tests.ops.test_pooling import POOLS, check_ties
from tests.program import loops
from tests.program.graphs import counted_graphs
from tests.support import channels_last, error, randomized


@pytest.fixture(autouse=True)
def _on_the_host(monkeypatch):
    monkeypatch.setattr(cuda_launch, "submit", cuda_host.submit)
    monkeypatch.setattr(first_use, "passed", lambda *_: True)
    with agrikern.use_backend("gpu"):
        yield


def chosen(param):
    """Each dtype and pack is a compilation, so the half types run each op's first case only."""
    check = param.values[0]
    if (
        check.mode == "training"
        and check.dtype is torch.bfloat16
        and "depthwise" in check.case.name
    ):
        return False  # its norm is Triton's, whose interpreter gets bf16 wrong
    first = next(c for c in CASES if c.name.split("/")[1] == check.case.name.split("/")[1])
    return check.dtype.itemsize == 4 or check.case is first


CASES = emulation.op_cases(cuda=True)


@pytest.mark.parametrize("check", list(filter(chosen, emulation.checks(CASES, GPU_DTYPES))))
def test_parity(check, monkeypatch):
    emulation.assert_passes(check, monkeypatch)


@pytest.mark.parametrize("pool", ["cascade", "direct"])
def test_ties(pool):
    check_ties(POOLS[pool], "cpu")


def test_a_missing_barrier_is_caught(monkeypatch, tmp_path):
    sources = shutil.copytree(cuda_launch.SOURCES, tmp_path / "cuda")
    text = (sources / "pyramid.cu").read_text()
    (sources / "pyramid.cu").write_text(text.replace("__syncthreads();", "", 1))
    monkeypatch.setattr(cuda_launch, "SOURCES", sources)
    with pytest.raises(AssertionError):
        check_ties(POOLS["cascade"], "cpu")


@pytest.mark.parametrize("name", ["3x3-stride-2", "3x3-gelu-two-slabs"])
def test_depthwise_as_on_a_large_map(name, monkeypatch):
    """On so small a card, packs are of 4, and a weight gradient's block takes many strips."""
    card = triton_launch.ASSUMED_CARD._replace(multiprocessors=1)
    monkeypatch.setattr(triton_launch, "ASSUMED_CARD", card)
    monkeypatch.setattr(depthwise_gpu, "THREADS", 32)
    (param,) = [
        param
        for param in emulation.checks(select([f"op/depthwise/{name}"]), [torch.float16])
        if param.values[0].mode == "training"
    ]
    emulation.assert_passes(param.values[0], monkeypatch)


@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_weight_cast_passes_its_first_use_check(dtype, mode):
    module, inputs = weight_cast.FirstUse().cases[0].build()
    verdict = rule.check(module, inputs, rule.Setting(dtype=dtype, mode=mode), calls=1)
    assert verdict.passed, verdict.worst


def test_weight_cast_is_exact_for_any_layout_and_number_of_weights(monkeypatch):
    monkeypatch.setattr(cuda_cast, "MAX_COPIES", 3)
    weights = [
        torch.randn(40, 7, 3, 3),
        channels_last(torch.randn(6, 5, 3, 2)),
        torch.randn(9, 1, 5, 5),
        torch.randn(4, 6, 3, 3).transpose(0, 1),
        torch.randn(3, 8, 1, 1)[:, ::2],
        torch.randn(2, 2, 1, 1),
        torch.randn(2, 3, 1, 1),
    ]
    *trained, unused, frozen = weights
    for weight in (*trained, unused):
        weight.requires_grad_()
    strides = [weight_cast.read_strides(w.shape, is_depthwise=w.shape[1] == 1) for w in weights]
    with torch.autocast("cpu", torch.float16):
        copies = weight_cast.WeightCast(weights, strides)(*weights)
    assert [x.stride() for x in copies] == strides
    assert all(torch.equal(x, w.half()) for x, w in zip(copies, weights, strict=True))
    assert not copies[-1].requires_grad

    grads = [torch.randn_like(x) for x in copies[:4]] + [torch.ones(()).half().expand(3, 4, 1, 1)]
    grads[1] = grads[1].contiguous()
    torch.autograd.backward(copies[:5], grads)
    assert all(torch.equal(w.grad, g.float()) for w, g in zip(trained, grads, strict=True))
    assert unused.grad is frozen.grad is None


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = layers.Conv(3, 4, 3)
        self.left = layers.GhostConv(4, 4)
        self.right = layers.Conv(4, 4, 3)

    def forward(self, x):
        y = self.stem(x)
        return self.left(y), self.right(y)


@pytest.mark.parametrize(
    "loop",
    [loops.writes_data, loops.leaves_an_output_unused],
    ids=lambda loop: loop.__name__,
)
def test_replay_casts_the_live_weights(loop, monkeypatch):
    """The CPU's kernels run the convs here, since the stand-in cannot record Triton's."""
    model = agrikern.accelerate(randomized(TwoHeads()))
    images = torch.randn(5, 2, 3, 6, 6)
    initial = model.right.conv.weight.detach().clone()
    casts = []

    def under_autocast(net, x, step):
        with torch.autocast("cpu", torch.bfloat16):
            loop(net, x, step)

    with agrikern.use_backend("auto"):
        expected = loops.trained(copy.deepcopy(model), under_autocast, images)
        monkeypatch.setattr(weight_cast, "has_kernel", lambda _: True)
        monkeypatch.setattr(
            cuda_launch, "submit", lambda *launch: casts.append(cuda_host.submit(*launch))
        )
        with counted_graphs("cpu") as graphs:
            found = loops.trained(model, under_autocast, images)
    assert graphs.replays == 6
    assert len(casts) >= 2 * len(images)
    assert error(found, expected) < 1e-3
    is_untouched = torch.equal(model.right.conv.weight, initial)
    assert is_untouched == (loop is loops.leaves_an_output_unused)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Sequential(layers.GhostConv(16, 16), layers.C3Ghost(16, 16)),
        lambda: torch.nn.Sequential(layers.GhostConv(16, 16), layers.Conv(16, 8, 3)),
        lambda: layers.GnConv(16, order=2),
    ],
    ids=["two-sources-and-siblings", "halves-that-are-written", "gnconv"],
)
@torch.no_grad()
def test_program_of_a_model_that_is_frozen_on_a_gpu(make, monkeypatch):
    monkeypatch.setattr(Options, "is_frozen_on_gpu", True)
    monkeypatch.setattr(depthwise_gpu, "copy_all", None)  # the taps are packed already
    model = randomized(make()).eval()
    x = channels_last(torch.randn(1, 16, 3, 5))
    with agrikern.use_backend("reference"):
        expected = model(x)
    with rule.full_precision():
        assert error(agrikern.freeze(model)(x), expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_depthwise_gradients_of_half_precision_weights(dtype):
    """The gated case needs no Triton kernel, so it can run in bfloat16 too."""
    (case,) = select(["op/depthwise/gated"])
    verdict = rule.check(*case.build(), rule.Setting(dtype=dtype, mode="eval"), calls=1)
    assert verdict.passed, verdict.worst
