"""`torch.compile` keeps the named blocks' kernels, and exporters do not."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import agrikern
from agrikern import layers, ops
from agrikern.layers.cases import CASES
from agrikern.ops import library, tape
from agrikern.ops.dispatch import OPS
from agrikern.ops.flattening import Flat
from agrikern.ops.operation import Operation
from agrikern.parity import rule
from agrikern.runtime.backend import current_backend
from tests.support import channels_last, error, kernels_run, randomized

LAYERS = {case.name: case for case in CASES}
TRAINING = rule.Setting()
AUTOCAST = rule.Setting(dtype=torch.bfloat16)
EVAL = rule.Setting(mode="eval")
INFERENCE = rule.Setting(mode="inference")
# Each registered op's folder, and its case if that is not the first.
REGISTERED = {
    "gates": ("gates", "normed-max-first"),
    "criss_cross": ("criss_cross", None),
    "weighted_sum": ("bifpn", "silu"),
    "switchable_atrous": ("atrous", None),
    "depthwise": ("depthwise", None),
    "gated_depthwise": ("depthwise", "gated"),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def graphs_of(function, x, **options):
    """The result, and the text of the graphs that were compiled."""
    texts = []

    def backend(graph, _):
        texts.append(graph.code)
        return graph

    return torch.compile(function, backend=backend, **options)(x), "".join(texts)


class Compiled(nn.Module):
    """Its references stay uncompiled."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *inputs):
        return (self.block if current_backend() == "reference" else compiled(self.block))(*inputs)


def step(module, x, call=None):
    x = x.clone().requires_grad_()
    y = (module if call is None else call)(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()])


@pytest.mark.parametrize(
    ("name", "op", "setting"),
    [
        ("cbam", "gates", TRAINING),
        ("se", "gates", INFERENCE),
        ("criss-cross", "criss_cross", AUTOCAST),
        ("bifpn-add", "bifpn", TRAINING),
        ("sac-bn-stride-2", "atrous", TRAINING),
        ("dwconv", "depthwise", AUTOCAST),
        ("dwconv", "depthwise", EVAL),
        ("gnconv", "depthwise", INFERENCE),
    ],
)
def test_layer_keeps_its_kernels_and_parity(name, op, setting):
    module, inputs = LAYERS[name].build()
    with kernels_run() as ran:
        verdict = rule.check(Compiled(module), inputs, setting)
    assert verdict.passed, verdict
    assert op in ran


@pytest.fixture(params=REGISTERED)
def registered(request, monkeypatch):
    """An op's name, and a function that gives its arguments."""
    op, case = REGISTERED[request.param]

    def arguments(setting, is_last):
        module, inputs = next(c for c in OPS[op].cases if case in (None, c.name)).build()
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(Operation, "run", lambda call: calls.append(call) or call.compiled())
            setting.module(module)(*setting.inputs(inputs, is_last))
        tensors, *rest = library.arguments(calls[0], Flat(calls[0]))
        return [x.detach().requires_grad_(x.requires_grad) for x in tensors], *rest

    return request.param, arguments


def test_opcheck(registered):
    name, arguments = registered
    op = getattr(torch.ops.agrikern, name)
    assert set(torch.library.opcheck(op, arguments(TRAINING, is_last=True)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("setting", [TRAINING, EVAL], ids=["training", "eval"])
def test_compiler_may_overwrite_what_forward_was_given(registered, setting, is_last):
    name, arguments = registered
    forward = getattr(torch.ops.agrikern, name)
    backward = getattr(torch.ops.agrikern, f"{name}_backward")
    tensors, statistics, *settings = arguments(setting, is_last)
    with torch.no_grad():
        copies = [x.clone() for x in tensors]
        y, token, *updated = forward(copies, statistics, *settings)
        for x in (y, *copies, *updated):
            x.fill_(7)
        grad = torch.randn_like(y)
        with kernels_run() as ran:
            from_tape = backward(grad, token, tensors, *settings)
        recomputed = backward(grad, token, tensors, *settings)
    assert not ran
    assert error(from_tape, recomputed) == 0


@pytest.mark.parametrize("momentum", [0.3, None])
def test_one_graph_follows_sizes_weights_and_statistics(momentum):
    block = randomized(layers.DWConv(8, 8, 3, 2))
    block.bn.momentum = momentum
    twin = agrikern.restore(copy.deepcopy(block))
    run = compiled(block, dynamic=True)
    for i, shape in enumerate([(2, 8, 9, 12), (3, 8, 14, 7)]):
        x = channels_last(torch.randn(shape))
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            result = step(block, x, run)
        expected = step(twin, x)
        assert result[0].stride() == expected[0].stride()
        assert error((result, [*block.buffers()]), (expected, [*twin.buffers()])) < 1e-5
        assert block.bn.num_batches_tracked == i + 1
        for module in (block, twin):
            module.conv.weight.data.add_(0.5)


def test_backward_uses_what_forward_saved_and_frees_it():
    block = randomized(layers.DWConv(8, 8, 3))
    run = compiled(block)
    x = torch.randn(2, 8, 5, 6)
    loss = run(x).square().sum()
    with kernels_run() as ran:
        loss.backward()
    assert not ran
    y = run(x)
    assert len(tape._tapes) == 1
    del y
    gc.collect(0)
    assert not tape._tapes


def test_backward_recomputes_what_was_moved():
    block = randomized(layers.DWConv(8, 8, 3))
    twin = copy.deepcopy(block)
    x = torch.randn(2, 8, 5, 6)

    def offloaded(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return compiled(block)(x)

    assert error(step(block, x, offloaded), step(twin, x)) < 1e-6
    assert error([*block.buffers()], [*twin.buffers()]) == 0


@pytest.mark.parametrize("is_inside", [False, True])
def test_activation_checkpointing(is_inside):
    block = randomized(layers.SE(8, 2))
    x = torch.randn(2, 8, 5, 6)

    def checkpointed(x):
        return checkpoint(block if is_inside else compiled(block), x, use_reentrant=False)

    result = step(block, x, compiled(checkpointed) if is_inside else checkpointed)
    assert error(result, step(block, x)) < 1e-6


def test_maps_that_no_kernel_takes_run_the_reference():
    maps = [torch.randn(2, 4, 3, 5), torch.randn(2, 4, 1, 1)]
    weights = torch.tensor([1.0, 3.0])
    y = compiled(lambda: ops.weighted_sum(maps, weights, "none"))()
    assert error(y, maps[0] + 3 * maps[1]) < 1e-6


def test_result_has_the_dtype_that_was_traced():
    """PyTorch promotes a bf16 map beside fp16 gates, and the kernels keep a map's dtype."""
    block = randomized(layers.SE(8, 2))
    x = torch.randn(2, 8, 5, 6).bfloat16()
    with torch.autocast("cpu", torch.float16), kernels_run() as ran:
        assert compiled(block)(x).dtype is torch.float32
    assert ran == ["gates"]


@pytest.mark.parametrize(
    "change",
    [
        agrikern.restore,
        lambda block: block.conv.register_forward_hook(lambda *call: 2 * call[2]),
        lambda block: prune.l1_unstructured(block.conv, "weight", 0.5),
        lambda block: setattr(block.conv, "padding_mode", "reflect"),
        lambda block: setattr(block.conv, "dilation", (2, 2)),
        lambda block: block.double(),
    ],
    ids=["restored", "hooked", "pruned", "reflecting", "dilated", "fp64"],
)
def test_changed_layer_runs_its_own_forward(change):
    block = randomized(layers.DWConv(8, 8, 3)).eval()
    change(block)
    x = torch.randn(2, 8, 5, 6, dtype=block.bn.weight.dtype)
    y, graphs = graphs_of(block, x)
    assert "agrikern." not in graphs
    assert error(y, block.act(block.bn(block.conv(x)))) < 1e-6


def test_changed_setting_compiles_again():
    block = randomized(layers.DWConv(8, 8, 3, activation=nn.LeakyReLU(0.1))).eval()
    x = channels_last(torch.randn(2, 8, 5, 6))
    for change in (
        lambda: None,
        lambda: setattr(block.act, "negative_slope", 0.5),
        lambda: setattr(block, "act", nn.Tanh()),
    ):
        change()
        y, graphs = graphs_of(block, x)
        assert "agrikern.depthwise" in graphs
        assert error(y, block.act(block.bn(block.conv(x)))) < 1e-5


def test_call_that_would_fall_back_is_left_to_the_compiler():
    block = layers.DWConv(8, 8, 3).eval()
    x = torch.randn(2, 8, 5, 6)
    with torch.no_grad():
        assert "agrikern." not in graphs_of(block, x, dynamic=True)[1]
        assert "agrikern.depthwise" in graphs_of(block, channels_last(x), dynamic=True)[1]


def test_only_compile_sees_the_ops():
    block = layers.SE(8, 2)
    x = torch.randn(2, 8, 5, 6)
    assert "agrikern.gates" in graphs_of(block, x)[1]
    assert "agrikern.gates" in graphs_of(agrikern.freeze(block), x)[1]
    for strict in (False, True):
        assert "agrikern." not in torch.export.export(block, (x,), strict=strict).graph_module.code
    torch.compiler.reset()
    with agrikern.use_backend("reference"):
        assert "agrikern." not in graphs_of(block, x)[1]
    torch.compiler.reset()
    gradient = torch.func.grad(lambda x: block(x).square().sum())
    assert error(compiled(gradient)(x), gradient(x)) < 1e-6


def test_graph_does_not_break_where_dynamo_cannot_ask_about_autocast(monkeypatch):
    """As in torch 2.11."""
    untraceable = torch.compiler.disable(torch.amp.is_autocast_available)
    monkeypatch.setattr(torch.amp, "is_autocast_available", untraceable)
    block = agrikern.restore(randomized(layers.CrissCrossAttention(8)))
    x = torch.randn(2, 8, 5, 6)
    with torch.no_grad(), torch.autocast("cpu"):
        assert error(torch.compile(block, fullgraph=True, backend="eager")(x), block(x)) < 1e-6
