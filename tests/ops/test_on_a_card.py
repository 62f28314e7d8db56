"""What only a real GPU can show."""

import copy

import pytest
import torch

import agrikern
from agrikern.ops.dispatch import GPU_DTYPES, OPS
from agrikern.parity.rule import Setting, check, float_tensors, full_precision
from agrikern.program.replay import use_replay
from agrikern.testing.catalog import select
from tests.ops.test_conv import check_tf32, conv_precision
from tests.support import channels_last, error, kernels_run, randomized

pytestmark = pytest.mark.gpu
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def build(op, device="cuda:0"):
    setting = Setting(torch.device(device), torch.float16, "inference")
    module, inputs = op.cases[0].build()
    return setting.module(module).requires_grad_(False), setting.inputs(inputs, channels_last=True)


@each_op
def test_side_stream_and_graph_replay(op):
    module, inputs = build(op)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        module(*inputs)
    torch.cuda.synchronize()
    with kernels_run() as ran, torch.cuda.graph(graph):
        captured = module(*inputs)
    for x in float_tensors(inputs):
        x.normal_()
    graph.replay()
    assert op.name in ran
    assert error(captured, module(*inputs)) == 0


@each_op
def test_tensors_on_another_card_than_the_current(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    results = [module(*inputs) for module, inputs in (build(op), build(op, "cuda:1"))]
    assert torch.cuda.current_device() == 0
    assert error(float_tensors(results[1])[0].cpu(), float_tensors(results[0])[0].cpu()) < 1e-3


def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB")
    x = channels_last(torch.randn(1, 64, 512, 512, device="cuda").half()).repeat(129, 1, 1, 1)
    x = channels_last(x)
    norm = agrikern.ops.Norm.of(randomized(torch.nn.BatchNorm2d(64)).cuda().eval())
    with torch.no_grad():
        for op in (
            lambda t: agrikern.ops.batch_norm_act(t, norm, "silu"),
            agrikern.ops.max_pool_2x2,
        ):
            assert torch.equal(op(x)[-1:], op(x[-1:]))
        for size in (1, 3):
            weight = torch.randn(64, 64, size, size, device="cuda").half() / 8
            last, alone = (
                agrikern.ops.conv_bn_act(t, weight, padding=size // 2)[-1:].clone()
                for t in (x, x[-1:])
            )
            assert error(last, alone) < 1e-3


def test_tf32_operands_are_rounded_to_nearest():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32")
    with conv_precision("tf32"):
        check_tf32("cuda")


@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
@pytest.mark.parametrize("name", ["stem-640", "3x3-p3", "upsample-concat-p3", "1x1-p5"])
def test_convs_at_real_sizes(name, dtype, mode):
    """Only these reach the large tiles."""
    (case,) = select([f"op/conv/{name}"], timed=True)
    verdict = check(*case.build(4), Setting(torch.device("cuda"), dtype, mode), calls=1)
    assert verdict.passed, verdict.worst


def test_more_planes_than_a_grid_axis_holds():
    x = torch.randn(128, 512, 2, 2, device="cuda")
    with agrikern.use_backend("reference"):
        expected = agrikern.ops.pyramid_pool(x)
    assert torch.equal(agrikern.ops.pyramid_pool(x), expected)


def test_model_moved_from_the_cpu():
    model, x = randomized(agrikern.models.create("yolov5n")).eval(), torch.rand(2, 3, 96, 64)
    with torch.no_grad(), full_precision():
        expected = model(x)[0]
        model = copy.deepcopy(model).cuda()
        for fast in (model, agrikern.freeze(model)):
            assert error(fast(x.cuda())[0].cpu(), expected) < 1e-4


def test_frozen_model_replays_graphs_and_owns_its_results():
    frozen = agrikern.freeze(randomized(agrikern.models.create("yolov5n")).cuda(), torch.float16)
    images = [torch.rand(1, 3, *size, device="cuda").half() for size in [(96, 64), (64, 128)] * 4]
    results = [frozen(x) for x in images]
    (span,) = next(iter(frozen.model._agrikern_programs.compiled.values())).spans.parts
    assert len(span.replayer.recordings) == 2
    with use_replay(False):
        assert error(results, [frozen(x) for x in images]) < 1e-3


def test_training_step_is_captured():
    model = agrikern.models.create("yolov5s-obstacle").cuda()
    loss, x = agrikern.detect.ComputeLoss(model), torch.rand(2, 3, 96, 64, device="cuda")
    targets = torch.tensor([[1, 0, 0.4, 0.6, 0.3, 0.2], [0, 0, 0, 0, 0, 0]], device="cuda")

    def step():
        return torch.autograd.grad(loss(model(x), targets)[0], list(model.parameters()))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.uniform_()
    graph.replay()
    flat = [torch.cat([g.flatten() for g in grads]) for grads in (captured, step())]
    assert error(*flat) < 1e-3
