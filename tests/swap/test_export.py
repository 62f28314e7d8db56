"""Compilers and exporters see plain PyTorch, at any size."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import agrikern
from agrikern import layers
from tests.support import error, randomized
from tests.swap import host, pasted, studies


def every_layer():
    rows = [
        [-1, 1, "GhostConv", [16, 3, 2]],
        [-1, 1, "CBAM", [16, 4, 3]],
        [-1, 1, "SAConv2d", [16, 3, 2]],
        [-1, 1, "C3HB", [32]],
        [-1, 1, "CNAM", [16, 3, 2]],
        [-1, 1, "BoT3", [16, 0.5, 1, 5, 4, "relative"]],
        [-1, 1, "SimSPPF", [32]],
        [-1, 1, "nn.Upsample", [None, 2]],
        [-1, 1, "EVCBlock", [32]],
        [[-1, 3], 1, "BiFPN_Add2", [16]],
        [-1, 1, "CrissCrossAttention", [16]],
        [-1, 1, "SimAM", []],
        [-1, 1, "ECA", []],
        [-1, 1, "CoordAtt", []],
        [-1, 1, "NAM", [16, True]],
        [-1, 1, "RepConv", [16]],
        [[-1, 6], 1, "IDetect", ["nc", "anchors"]],
    ]
    return agrikern.models.Detector(
        {"nc": 2, "anchors": [[4, 5], [9, 7]], "backbone": rows, "head": []}
    )


def swapped():
    blocks = pasted.ForkCBAM(16), pasted.CrissCross(16), studies.Energy()
    return nn.Sequential(host.Unit(3, 16, 3, 4), host.Stage(16, 16), host.Pooling(16), *blocks)


@pytest.fixture(params=[every_layer, swapped])
def network(request):
    return agrikern.accelerate(randomized(request.param())).eval()


SIZES = (48, 88), (56, 40), (64, 72)


def gradients(network, outputs):
    parameters = [p for p in network.parameters() if p.requires_grad]
    grads = torch.autograd.grad(sum(y.square().mean() for y in outputs), parameters)
    return torch.cat([g.flatten() for g in grads])


@pytest.mark.parametrize("wrap_first", [False, True])
def test_compiles_as_one_graph_in_training(network, wrap_first):
    """In fp64, where no kink flips. tests/swap/test_compile.py has the kernels."""
    torch.compiler.reset()
    network = network.double()
    if wrap_first and isinstance(network, agrikern.models.Detector):
        network = nn.Sequential(
            network.model[0], layers.CBAM(16).double()
        )  # the whole is slow to trace twice
    compiled = torch.compile(
        agrikern.restore(network.train()) if wrap_first else network.train(),
        fullgraph=True,
        backend="aot_eager",
    )
    agrikern.accelerate(compiled)
    for size in SIZES[:2]:
        x = torch.randn(2, 3, *size, dtype=torch.float64)
        result = (y := compiled(x), gradients(network, y))
        with agrikern.use_backend("reference"):
            y = network(x)
        assert error(result, (y, gradients(network, y))) < 1e-9


def test_activation_checkpointing(network):
    x = torch.randn(2, 3, *SIZES[0])
    plain, kept = network.train()(x), checkpoint(network, x, use_reentrant=False)
    assert error(gradients(network, kept), gradients(network, plain)) < 1e-6


@pytest.mark.parametrize(
    "capture",
    [
        lambda m, x: torch.jit.trace(m, x, strict=False, check_trace=False),
        lambda m, x: torch.export.export(m, (x,)).module(),
    ],
    ids=["trace", "export"],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_captured_graph(network, capture):
    first, second = torch.randn(2, 2, 3, *SIZES[0])
    with torch.no_grad():
        assert error(capture(network, first)(second), network(second)) < 1e-4


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_onnx(network, dynamo, tmp_path):
    if not dynamo and isinstance(network, nn.Sequential):
        del network[4]  # the older exporter lacks the torch.diag of the pasted criss-cross
    size = (48, 84) if isinstance(network, nn.Sequential) else SIZES[0]  # a 12×21 criss-cross
    first, second = torch.randn(2, 1, 3, *size)
    torch.onnx.export(
        network,
        (first,),
        path := str(tmp_path / "model.onnx"),
        input_names=["image"],
        dynamo=dynamo,
        verbose=False,
    )
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert (
        error(
            list(map(torch.from_numpy, session.run(None, {"image": second.numpy()}))),
            network(second),
        )
        < 1e-4
    )
