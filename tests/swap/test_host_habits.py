"""What trainers do to a model, and what `explain` and `agrikern run` tell their users."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import agrikern
from agrikern import layers
from tests.support import error, kernels_run, randomized, run_python
from tests.swap import host, pasted


def step_with(optimizer):
    def write(model):
        trainer = optimizer(model.parameters())
        model(torch.randn(2, 3, 32, 32))[1][0].square().mean().backward()
        trainer.step()

    return write


def average_with_another(model):
    for mine, other in zip(
        model.state_dict().values(), host.Model().state_dict().values(), strict=True
    ):
        if mine.is_floating_point():
            mine *= 0.9
            mine += 0.1 * other


def average_after_a_cast_in_inference_mode(model):
    with torch.inference_mode():
        model.half().float()
        average_with_another(model)


def prune_for_good(model):
    prune.remove(prune.l1_unstructured(model.model[0].filter, "weight", 0.3), "weight")


WRITES = {
    "sgd": step_with(lambda p: torch.optim.SGD(p, 0.01)),
    "fused-adamw": step_with(lambda p: torch.optim.AdamW(p, 0.01, fused=True)),
    "load": lambda m: m.load_state_dict(host.Model().state_dict()),
    "ema": average_with_another,
    "ema-foreach": torch.no_grad()(
        lambda m: torch._foreach_lerp_(list(m.parameters()), list(host.Model().parameters()), 0.1)
    ),
    "ema-after-cast": average_after_a_cast_in_inference_mode,
    "cast": lambda m: m.half().float(),
    "rebound-data": lambda m: setattr(w := m.model[0].filter.weight, "data", -w.data),
    "added-data": lambda m: m.model[10].m[0].bias.data.add_(1),
    "strided-data": lambda m: setattr(w := m.model[0].norm.weight, "data", w.data[:1].expand(8)),
    "prune": prune_for_good,
    "training-forward": lambda m: m.train()(torch.randn(2, 3, 32, 32)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_every_write_reaches_the_next_output(model, image, write):
    with torch.no_grad():
        before = agrikern.accelerate(model)(image)
    write(model)
    with torch.no_grad():
        after = model.eval()(image)  # unlisted, so that it may take the path of the call before
        with kernels_run() as ran:
            assert error(model(image), after) == 0
        assert error(after, agrikern.restore(model)(image)) < 1e-5 < error(after, before)
    assert "conv" in ran


def test_accelerate_leaves_no_trace():
    blocks = pasted.ForkCBAM(16), pasted.Switchable(16, 16, finish=True), pasted.CrissCross(16)
    model = randomized(nn.ModuleList([host.Model(), *blocks]))
    model[0].model[2].to(memory_format=torch.channels_last).eval()

    def state():
        tensors = [(x.data_ptr(), x.stride(), x.tolist()) for x in model.state_dict().values()]
        modes = [m.training for m in model.modules()], [p.grad for p in model.parameters()]
        return list(model.state_dict()), tensors, modes, torch.get_rng_state().tolist()

    before = state()
    agrikern.accelerate(model)
    assert state() == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("folded", [False, True])
def test_half_precision_without_autocast(model, image, dtype, folded):
    def train_once(network):
        with torch.autocast("cpu"):
            sum(y.float().square().mean() for y in network.train()(image)).backward()
        assert all(p.grad.isfinite().all() for p in network.parameters() if p.requires_grad)

    train_once(agrikern.accelerate(model))
    twin = copy.deepcopy(model.eval()).to(dtype)
    with torch.no_grad():
        logits = (twin.fuse() if folded else twin)(image.to(dtype))[1]
    assert logits[0].dtype is dtype
    assert error(logits, model(image)[1]) < 16 * torch.finfo(dtype).eps
    train_once(twin.float())


def test_frozen_layers_and_changing_sizes(model):
    plain = model.train().double()
    plain.model[:3].requires_grad_(False)
    plain.model[2].left.norm.eval()
    fast = agrikern.accelerate(copy.deepcopy(plain))
    for shape in ((2, 3, 40, 56), (1, 3, 64, 24), (3, 3, 32, 32)):
        x = torch.randn(shape).double()
        for network in (fast, plain):
            sum(y.square().mean() for y in network(x)).backward()
    assert fast.model[0].filter.weight.grad is None
    grads = [
        torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad])
        for m in (fast, plain)
    ]
    assert error((grads[0], list(fast.buffers())), (grads[1], list(plain.buffers()))) < 1e-10


def test_grad_cam(model, image):
    def heat(network):
        seen = []
        layer = network.model[8]
        layer.register_forward_hook(lambda _, __, y: seen.append(y))
        layer.out.register_forward_hook(lambda _, __, y: y.register_hook(seen.append) and None)
        network(image)[1][0][..., 4].sum().backward()
        return seen

    assert error(heat(agrikern.accelerate(copy.deepcopy(model))), heat(model)) < 1e-5


class Chunked(nn.Module):
    """A C2f."""

    def __init__(self, cut):
        super().__init__()
        self.cut, self.first, self.last = cut, host.Unit(8, 12), host.Unit(24, 8)
        self.body = nn.ModuleList([host.Skip(6), host.Skip(6)])

    def forward(self, x):
        parts = list(self.cut(self.first(x)))
        for block in self.body:
            parts.append(block(parts[-1]))
        return x + self.last(torch.cat(parts, 1))


@pytest.mark.parametrize(
    "cut",
    [
        lambda y: y.chunk(2, 1),
        lambda y: y.split((6, 6), dim=1),
        lambda y: torch.chunk(y, dim=1, chunks=2)[::-1],
    ],
)
def test_branches_that_share_results(cut):
    block = agrikern.accelerate(Chunked(cut))
    assert agrikern.explain(block).accelerated[""] == "graph"
    agrikern.testing.assert_parity(block, torch.randn(2, 8, 5, 7))


class Traceable(host.Model):
    """Has YOLOv7's loop."""

    def forward_once(self, x):
        return x if self.traced else self._forward_once(x)


def test_explain_tells_of_yolov7s_habits():
    extras = [layers.BiFPN_Add2(8, 8), layers.CrissCrossAttention(8), layers.SAConv2d(8, 8, 3)]
    others, yolov7 = host.Model(), Traceable()
    others.extras = yolov7.extras = nn.ModuleList(extras)
    tracing, untrained = agrikern.explain(yolov7).notes
    assert "--no-trace" in tracing
    assert "never trains extras.0.w, extras.1.gamma, extras.2.weight_diff." in untrained
    assert untrained in str(agrikern.explain(yolov7))
    assert not agrikern.explain(others).notes
    assert not agrikern.explain(agrikern.models.create("yolov7-tiny")).notes


SCRIPT = """
import copy, sys, torch
from tests.support import kernels_run
from tests.swap import host

class Probing(host.Model):
    def __init__(self):
        super().__init__()
        with kernels_run() as ran:
            self(torch.zeros(2, 3, 32, 32))
        assert not ran

model = Probing()
for network in (model, copy.deepcopy(model).eval().fuse()):
    with kernels_run() as ran:
        network(torch.rand(2, 3, 32, 32))
    print(ran.count("conv"), __name__, sys.argv[1:])
"""


def test_run_accelerates_a_script_and_reports_once(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    code = "import sys; sys.stderr = sys.stdout; from agrikern.cli import main; main()"
    printed = run_python("-c", code, "run", script, "--help", "-x", "1", PYTHONPATH=".")
    assert printed.count("22 __main__ ['--help', '-x', '1']") == 2
    assert printed.count("agrikern:") == 1
    assert "Stranger: its forward needs a size" in printed
