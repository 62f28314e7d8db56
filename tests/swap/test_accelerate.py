import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import agrikern
from tests.support import channels_last, error, kernels_run, run_python
from tests.swap import host

CONVS = 22  # that our own kernel runs in the model; Branchy's two are grouped


def plainly(model, *args, **kwargs):
    with agrikern.use_backend("reference"):
        return model(*args, **kwargs)


def assert_fused_and_right(model, image, convs=CONVS):
    with torch.no_grad():
        unlisted = [model(image) for _ in range(2)]  # the second may skip its checks
        with kernels_run() as ran:
            result = model(image)
        assert error([*unlisted, result], [plainly(model, image)] * 3) < 1e-5
    assert ran.count("conv") == convs


def test_recognises_blocks_under_any_name(model, image):
    keys, state = list(model.state_dict()), torch.get_rng_state()
    assert agrikern.accelerate(model) is model
    assert list(model.state_dict()) == keys
    assert torch.equal(torch.get_rng_state(), state)
    report = agrikern.explain(model, image)
    kinds = [
        report.accelerated.get(name)
        for name in (
            "",
            "model.0",
            "model.2",
            "model.2.body.0",
            "model.5",
            "model.7",
            "model.9",
            "model.10",
        )
    ]
    assert kinds == [
        "layer_loop",
        "conv",
        "csp",
        "residual",
        "pyramid",
        "concat",
        "branch_sum",
        "head",
    ]
    assert report.accelerated["model.3.inner"] == "conv"
    assert list(report.skipped) == ["model.3"]
    assert report.kernels["model.5"] == ["pyramid: cpu"]
    assert "left alone: its forward needs a size" in str(report)
    assert_fused_and_right(model, image)


def test_only_the_accelerated_instance_changes_and_restore_undoes_it(model, image):
    other = copy.deepcopy(model)
    agrikern.accelerate(model)
    assert_fused_and_right(other, image, convs=0)
    assert_fused_and_right(agrikern.restore(model), image, convs=0)
    assert not agrikern.explain(model).accelerated
    assert_fused_and_right(agrikern.accelerate(agrikern.accelerate(model)), image)


def test_wiring_is_exact_in_training(model, image):
    plain, fast = model.double().train(), agrikern.accelerate(copy.deepcopy(model).double().train())
    for each in (plain, fast):
        sum(y.square().sum() for y in each(image.double())).backward()
    grads = [torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (plain, fast)]
    assert error(*grads) < 1e-11
    assert error(list(fast.buffers()), list(plain.buffers())) < 1e-12


@pytest.mark.parametrize("fuse_first", [False, True])
def test_survives_the_hosts_fuse(model, image, fuse_first):
    model = agrikern.accelerate(model.fuse()) if fuse_first else agrikern.accelerate(model).fuse()
    assert_fused_and_right(copy.deepcopy(model), image)


@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.model[0].filter.weight.data.mul_(2),
        lambda m: m.model[4].norm.running_mean.data.add_(1),
        lambda m: setattr(m.model[4].norm, "eps", 0.5),
        lambda m: setattr(m.model[2].body[0], "skip", False),
        lambda m: setattr(m.model[0], "gate", nn.ReLU()),
        lambda m: m.model[4].norm.train(),
        lambda m: m.model[10].anchors.mul_(3),
        lambda m: m.half().float(),
        lambda m: setattr(m.model[0].filter, "weight", nn.Parameter(-m.model[0].filter.weight)),
        lambda m: setattr(m.model[4].norm, "running_var", 2 * m.model[4].norm.running_var),
        lambda m: setattr(m.model[9].gate, "negative_slope", 0.5),
        lambda m: m.model[2].body.append(m.model[2].body.pop(0)),
        lambda m: m.model[7].f.__setitem__(1, 2),
    ],
)
def test_never_stale(model, image, write):
    with torch.no_grad():
        before = agrikern.accelerate(model)(image)
    write(model)
    assert error(model(image), before) > 1e-5
    assert_fused_and_right(model, image)


def test_checkpoint_is_stock_and_fast_again_when_loaded(model, image, tmp_path):
    agrikern.accelerate(model).fuse()
    expected = model(image)
    torch.save((model, image, expected), path := tmp_path / "model.pt")
    assert not [
        name
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if "agrikern" in name
    ]
    assert_fused_and_right(torch.load(path, weights_only=False)[0], image)
    code = f"""
import sys, torch
sys.modules["agrikern"] = None
model, image, expected = torch.load({str(path)!r}, weights_only=False)
print(torch.allclose(model(image)[0], expected[0], rtol=1e-3, atol=1e-3))"""
    assert run_python("-c", code).split() == ["True"]


@pytest.mark.parametrize(
    "name",
    [
        "model.0.filter",
        "model.2.body",
        "model.2.left",
        "model.5.pool",
        "model.6",
        "model.7",
        "model.10.m.0",
    ],
)
def test_hooks_see_what_they_saw_before(model, image, name):
    seen = []
    agrikern.accelerate(model).get_submodule(name).register_forward_hook(
        lambda _, __, y: seen.append(y) or y * 2
    )
    with kernels_run() as ran:
        result = model(image)
    ours = seen[:]
    assert error(result, plainly(model, image)) < 1e-5
    assert error(ours, seen[len(ours) :]) < 1e-5
    assert all(y.is_contiguous() for y in ours)
    assert ran.count("conv") >= CONVS - 2


def test_global_hooks_and_flop_counters_see_every_module(model, image):
    def count():
        calls = []
        with nn.modules.module.register_module_forward_hook(lambda m, *_: calls.append(m)):
            model(image)
        with FlopCounterMode(display=False) as counter:
            model(image)
        return len(calls), counter.get_total_flops()

    before = count()
    agrikern.accelerate(model)
    assert count() == before


def test_pruned_and_parametrised_weights(model, image):
    agrikern.accelerate(model)
    prune.l1_unstructured(model.model[0].filter, "weight", 0.5)
    parametrize.register_parametrization(model.model[4].filter, "weight", nn.Tanh())
    assert_fused_and_right(model, image, convs=CONVS - 2)


def test_sync_batch_norm_keeps_its_activation(model, image):
    assert_fused_and_right(
        nn.SyncBatchNorm.convert_sync_batchnorm(agrikern.accelerate(model)), image
    )


def test_other_arguments_run_the_original(model, image):
    agrikern.accelerate(model)
    assert model._forward_once(image, stop_early=True).shape == (2, 16, 10, 14)
    assert error(model(image, flipped=True), plainly(model, image.flip(3))) < 1e-5


@pytest.mark.parametrize("weights_last", [False, True])
@pytest.mark.parametrize("input_last", [False, True])
def test_output_has_the_layout_that_it_had(model, weights_last, input_last):
    block, x = model.model[2], torch.randn(2, 16, 5, 7)
    block = block.to(memory_format=torch.channels_last) if weights_last else block
    x = channels_last(x) if input_last else x
    assert agrikern.accelerate(block)(x).stride() == plainly(block, x).stride()


def test_autocast_gives_the_dtypes_that_it_gave(model, image):
    agrikern.accelerate(model)
    for training in (False, True):
        with torch.autocast("cpu", torch.bfloat16):
            results = [
                f(copy.deepcopy(model).train(training), image)
                for f in (nn.Module.__call__, plainly)
            ]
        assert results[0][0].dtype == results[1][0].dtype == torch.bfloat16
        assert error(*results) < 0.1


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, reentrant):
    block, x = (
        agrikern.accelerate(model.model[2].train()),
        torch.randn(2, 16, 6, 6, requires_grad=True),
    )
    (expected,) = torch.autograd.grad(block(x).square().sum(), x)
    checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(x.grad, expected)


def jit_trace(block, x):
    torch.jit.save(torch.jit.trace(block, x), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "capture",
    [
        jit_trace,
        lambda block, _: torch.fx.symbolic_trace(block),
        lambda block, x: torch.export.export(block, (x,)).module(),
        lambda block, _: torch.compile(block, fullgraph=True, backend="aot_eager"),
        lambda block, _: lambda x: torch.vmap(block)(x[None])[0],
    ],
    ids=["jit", "fx", "export", "compile", "vmap"],
)
@pytest.mark.parametrize("ours", [False, True])
def test_tracers_see_plain_pytorch(model, capture, ours):
    block = agrikern.accelerate(agrikern.layers.C3(16, 8).eval() if ours else model.model[2])
    first, second = torch.randn(2, 2, 16, 6, 6)
    assert error(capture(block, first)(second), plainly(block, second)) < 1e-5


def test_first_call_under_inference_mode_does_not_break_training(model, image):
    agrikern.accelerate(model).model[2].body[0].note = "a configuration not yet proven"
    with torch.inference_mode(), kernels_run() as ran:
        model(image)
    model(image)[0].sum().backward()
    assert ran.count("conv") == CONVS
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_not_a_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        agrikern.accelerate({})


def test_model_fused_before_its_classes_were_ever_wrapped():
    code = """
import torch, agrikern
from tests.support import kernels_run
from tests.swap import host
model = host.Model().eval().fuse()
for fast in (agrikern.freeze(model), agrikern.accelerate(model)):
    with kernels_run() as ran:
        fast(torch.rand(1, 3, 32, 32))
    print(ran.count("conv"))"""
    assert run_python("-c", code).split() == [str(CONVS)] * 2


@pytest.mark.parametrize("fused", [False, True])
def test_a_model_that_has_run_is_still_freed(image, fused):
    model = agrikern.accelerate(host.Model().eval())
    (model.fuse() if fused else model)(image)
    alive = [weakref.ref(module) for module in model.modules()]
    del model
    for _ in range(5):  # each round frees one level of blocks
        gc.collect()
    assert not any(module() for module in alive)
