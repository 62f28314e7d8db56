"""Triton kernels on CPU tensors, through their real launchers. The interpreter's bf16 is wrong."""

import copy
import mmap

import numpy as np
import pytest
import torch
from triton.runtime import interpreter
from triton.runtime.interpreter import interpreter_builder

import agrikern
from agrikern.ops.conv import gemm
from agrikern.ops.conv.reference import join
from agrikern.ops.conv.tiles import Precision
from agrikern.ops.dispatch import OPS
from agrikern.ops.max_pool import gpu as max_pool_gpu
from agrikern.parity import first_use, rule
from agrikern.runtime import backend, triton_launch
from agrikern.testing.catalog import select
from tests.layers.test_study_blocks import check_far_codewords
from tests.offline import emulation
from tests.offline.interpreter import _quick_interpreter  # noqa: F401
from tests.ops.test_attention import LARGE_LOGITS, check_gate_ties, check_large_logits
from tests.ops.test_conv import check_tf32
from tests.ops.test_losses import check_singular_points
from tests.ops.test_pooling import check_ties
from tests.support import channels_last, error, kernels_run

# cuDNN runs these convs, and their epilogue is norm_act's kernel. "wide-1x1" has its own test.
LEFT_OUT = ["winograd", "dilated", "1x5", "strided", "7x7", "many", "groups", "wide"]
CASES = [
    case
    for case in emulation.op_cases(cuda=False)
    if not case.name.startswith(tuple(f"op/conv/{name}" for name in LEFT_OUT))
]
DTYPES = (torch.float32, torch.float16)


@pytest.mark.parametrize(
    "check",
    emulation.checks(CASES, DTYPES)
    + emulation.checks(select(["layer/bottleneck", "layer/cnam"]), DTYPES[:1]),
)
def test_parity(check, monkeypatch):
    emulation.assert_passes(check, monkeypatch)


@pytest.mark.parametrize(
    "op",
    [op for op in OPS.values() if f"op/{op.name}/" not in emulation.CUDA_OPS],
    ids=lambda op: op.name,
)
def test_blocks_in_reverse_order_give_the_same_bits(op, trusted, monkeypatch):
    """A race between blocks would show, and unwritten memory is NaN."""

    def results():
        module, inputs = op.cases[0].build()
        mode = "training" if op.cases[0].trainable else "inference"
        setting = rule.Setting(mode=mode)
        inputs = setting.inputs(inputs, channels_last=True)
        with setting.forward_pass():
            outputs = rule.float_tensors(module(*inputs))
        if mode == "training":
            sum(y.square().sum() for y in outputs).backward()
        leaves = (*rule.float_tensors(inputs), *module.parameters())
        return [*outputs, *module.buffers(), *(x.grad for x in leaves if x.grad is not None)]

    def reversed_index(*index, set_index=interpreter_builder.set_grid_idx):
        set_index(
            *(size - 1 - i for size, i in zip(interpreter_builder.grid_dim, index, strict=True))
        )

    forward = results()
    monkeypatch.setattr(interpreter_builder, "set_grid_idx", reversed_index)
    assert all(
        torch.equal(a, b) and a.isfinite().all() for a, b in zip(forward, results(), strict=True)
    )


@pytest.mark.usefixtures("unchecked")
def test_first_call_equals_the_second_and_counts_one_batch():
    block, x = agrikern.layers.Conv(8, 16), channels_last(torch.randn(2, 8, 5, 5))
    first = block(x)
    assert block.bn.num_batches_tracked == 1
    assert torch.equal(block(x), first)
    with torch.no_grad():  # later calls at inference skip the checks, and still read live weights
        assert torch.equal(block.eval()(x), block(x))
        block.bn.weight.data.neg_()
        block.conv.weight.data.mul_(2)
        torch.testing.assert_close(block(x), agrikern.restore(block)(x))


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(first_use, "_faults", {})
    with agrikern.use_backend("gpu"):
        yield


@pytest.mark.usefixtures("unchecked")
def test_ties():
    check_ties(agrikern.ops.max_pool_2x2, "cpu")


@pytest.mark.parametrize("shared", [False, True])
def test_gate_ties(shared, trusted):
    check_gate_ties(shared, "cpu")


@pytest.mark.parametrize(("size", "expected"), LARGE_LOGITS)
def test_logits_past_the_range_of_fp16(size, expected, trusted):
    check_large_logits(size, expected, torch.float16, "cpu")


def test_singular_boxes_and_far_codewords(trusted):
    check_singular_points(torch.float32, "cpu")
    check_far_codewords("cpu")


@pytest.fixture
def trusted(unchecked, monkeypatch):
    monkeypatch.setattr(first_use, "passed", lambda *_: True)


def use_one_multiprocessor(monkeypatch):
    """Then small maps take the largest tiles, and each span of a reduction has several."""
    card = triton_launch.ASSUMED_CARD._replace(multiprocessors=1)
    monkeypatch.setattr(triton_launch, "ASSUMED_CARD", card)


@pytest.mark.parametrize(
    "check",
    emulation.checks(
        select(["conv/small-detector", "conv/wide-1x1", "conv/narrow-3x3-stride-2"]), DTYPES[1:]
    ),
)
def test_parity_with_the_largest_tiles_and_64_bit_offsets(check, monkeypatch):
    use_one_multiprocessor(monkeypatch)
    monkeypatch.setattr(gemm, "MAX_NARROW_ELEMENTS", 0)
    emulation.assert_passes(check, monkeypatch)


@pytest.mark.parametrize("size", [1, 3])
def test_conv_of_a_map_whose_offsets_pass_32_bits(size, trusted):
    """The map is a slice of 4.5 GB, of which it touches one page a pixel."""
    dense = channels_last(torch.randn(2, 8, 4, 9).half())
    stride = 2**25
    pages = mmap.mmap(-1, 72 * stride * 2, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    x = torch.frombuffer(pages, dtype=torch.float16)
    x = x.as_strided(dense.shape, (36 * stride, 1, 9 * stride, stride)).copy_(dense)
    weight = torch.randn(8, 8, size, size).half().requires_grad_(size == 1)

    def results(x):
        with kernels_run() as ran:
            y = agrikern.ops.conv_bn_act(x, weight, padding=size // 2)
        assert ran == ["conv"]
        return [y, *torch.autograd.grad(y, weight, x)] if size == 1 else [y]

    assert all(map(torch.equal, results(x), results(dense)))


def test_tf32_operands_are_rounded_to_nearest(trusted, monkeypatch):
    def truncated(operand):
        bits = operand.data.view(np.uint32) >> 13 << 13
        return interpreter.TensorHandle(bits.view(np.float32), operand.dtype)

    def tensor_cores(a, b, *rest, dot=interpreter_builder.create_dot):
        return dot(truncated(a), truncated(b), *rest)

    monkeypatch.setattr(interpreter_builder, "create_dot", tensor_cores)
    monkeypatch.setattr(Precision, "of", lambda _: Precision.TF32)
    check_tf32("cpu")


def test_conv_takes_moments_of_a_map_with_a_large_mean(trusted):
    x = channels_last(0.125 * torch.randn(3, 8, 9, 7))
    weight = torch.eye(8).view(8, 8, 1, 1)
    bn = torch.nn.BatchNorm2d(8, momentum=1.0)
    agrikern.ops.conv_bn_act(x, weight, torch.full((8,), 1000.0), agrikern.ops.Norm.of(bn))
    expected = (x + 1000).double().var((0, 2, 3))
    torch.testing.assert_close(bn.running_var.double(), expected, rtol=5e-4, atol=0)


def test_stem_of_a_packed_filter_and_an_image_with_gaps(trusted):
    image = torch.randn(2, 6, 9, 32)[:, ::2, :, ::2]
    weight = torch.randn(8, 3, 6, 6)
    y = agrikern.ops.conv_bn_act(image, agrikern.ops.pack_filter(weight), stride=2, padding=2)
    assert error(y, torch.conv2d(image, weight, stride=2, padding=2)) < 1e-6


def test_gradients_of_some_sources_from_a_slice_of_a_gradient(trusted):
    shapes = [(2, 8, 4, 6), (2, 5, 4, 6), (2, 16, 2, 3), (2, 8, 4, 6)]
    maps = [channels_last(torch.randn(shape)) for shape in shapes]
    wanted = [x.requires_grad_() for x in maps[1:]]
    sources = [agrikern.ops.Source(x, upsample=x.shape[2] == 2) for x in maps]
    weight = torch.randn(16, 37, 1, 1)
    y = agrikern.ops.conv_bn_act(sources, weight)
    expected = torch.conv2d(join(sources), weight)
    for width in (16, 24, 19):
        upstream = channels_last(torch.randn(2, width, 4, 6))[:, -16:]
        grads = [torch.autograd.grad(z, wanted, upstream, retain_graph=True) for z in (y, expected)]
        assert error(*grads) < 1e-6


def test_half_precision_norm_is_tracked_and_differentiated(trusted):
    x = channels_last(torch.randn(2, 8, 5, 5).half())
    bn = torch.nn.BatchNorm2d(8, momentum=0.5).half()
    twin = copy.deepcopy(bn).double()
    y = agrikern.ops.batch_norm_act(x, agrikern.ops.Norm.of(bn), "silu")
    y.backward(x)
    torch.nn.functional.silu(twin(x.double())).backward(x.double())
    states = [[n.running_mean, n.running_var, n.weight.grad, n.bias.grad] for n in (bn, twin)]
    assert error(*states) < 2**-10


def test_statistics_over_many_spans_with_a_large_mean(trusted, monkeypatch):
    use_one_multiprocessor(monkeypatch)
    x = channels_last(1000 + 0.125 * torch.randn(3, 16, 19, 17))
    bn = torch.nn.BatchNorm2d(16, momentum=1.0)
    agrikern.ops.batch_norm_act(x, agrikern.ops.Norm.of(bn))
    torch.testing.assert_close(
        bn.running_var.double(), x.double().var((0, 2, 3)), rtol=2e-4, atol=0
    )


@pytest.mark.usefixtures("unchecked")
def test_first_use_check_runs_once_and_leaves_no_trace(monkeypatch):
    calls, right = [], max_pool_gpu.forward
    monkeypatch.setattr(max_pool_gpu, "forward", lambda *args: calls.append(right(*args)))
    x = torch.rand(1, 16, 4, 4)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), kernels_run() as ran:
        agrikern.ops.max_pool_2x2(x)
        first = len(calls)
        agrikern.ops.max_pool_2x2(x)
    assert first > 1
    assert len(calls) == first + 1
    assert ran == ["max_pool"] * 2
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    "broken", [lambda _, out: out.fill_(1), lambda *_: 1 / 0], ids=["wrong", "raises"]
)
def test_failed_first_use_check_warns_once_and_falls_back(monkeypatch, broken):
    monkeypatch.setattr(max_pool_gpu, "forward", broken)
    x = torch.rand(1, 16, 4, 4)
    with pytest.raises(backend.KernelError, match="max_pool failed its check"):
        agrikern.ops.max_pool_2x2(x)
    with backend.set_within(backend._strict, False), pytest.warns(backend.KernelWarning) as caught:
        results = [agrikern.ops.max_pool_2x2(x) for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(results[1], torch.nn.functional.max_pool2d(x, 2))


@pytest.mark.usefixtures("unchecked")
def test_out_of_memory_never_disables_a_kernel(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    x = torch.rand(1, 16, 4, 4)
    with monkeypatch.context() as patch:
        patch.setattr(max_pool_gpu, "forward", exhausted)
        with pytest.raises(torch.OutOfMemoryError):
            agrikern.ops.max_pool_2x2(x)
    with kernels_run() as ran:
        agrikern.ops.max_pool_2x2(x)
    assert ran == ["max_pool"]
