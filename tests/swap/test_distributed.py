"""Several processes and replicas. The script knows nothing of agrikern but how to look for it."""

import copy
from unittest.mock import patch

import pytest
import torch

import agrikern
from tests.support import error, kernels_run, run_python
from tests.swap import host, studies
from tests.swap.pasted import ForkCBAM, Switchable

SCRIPT = """
import sys, torch, torch.distributed as dist
import agrikern
from tests.support import kernels_run
from tests.swap import host

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
ours = torch.nn.Sequential(
    agrikern.layers.SAConv2d(3, 16, 3), agrikern.layers.BoT3(16, 16), agrikern.layers.EVCBlock(16)
)
for network in (host.Model(), agrikern.models.create("yolov5s-leaf", 2), ours):
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    targets = torch.tensor([[0, 1, 0.4, 0.6, 0.3, 0.2]])[:rank]  # rank 0 has none
    for step in range(3):
        with kernels_run() as ran:
            out = model(torch.rand(2, 3, 64 if network is not ours else 8, 64) + rank)
        if isinstance(network, agrikern.models.Detector):
            loss, _ = agrikern.detect.ComputeLoss(model)(out, targets)
        else:
            loss = sum(y.square().mean() for y in out)
        optimizer.zero_grad()
        loss.backward()
        assert ran and all(p.grad is not None for p in model.parameters() if p.requires_grad)
        optimizer.step()
    mine = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.all_gather(both := [torch.empty_like(mine), torch.empty_like(mine)], mine)
    assert torch.equal(*both) and mine.isfinite().all()
print("equal", *sys.argv[1:])
dist.destroy_process_group()
"""


def test_two_ranks_under_torchrun(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    printed = run_python(
        *launcher.split(),
        "-m",
        "agrikern",
        "run",
        script,
        "--epochs",
        "3",
        PYTHONPATH=".",
        GLOO_SOCKET_IFNAME="lo",
    )
    assert printed.count("equal") == printed.count("--epochs") == 2


def replica_of(module):
    """As DataParallel makes one: its parameters are plain tensors, computed from the original's."""
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
    for name, parameter in module._parameters.items():
        if parameter is None:
            replica._parameters[name] = None
        else:
            setattr(replica, name, 0.9 * parameter)
    return replica


@pytest.mark.parametrize("pasted", [False, True])
def test_data_parallel_replica_uses_its_own_weights(model, image, pasted):
    if pasted:
        model = torch.nn.Sequential(
            host.Unit(3, 24), ForkCBAM(24), studies.Hor(24), Switchable(24, 8)
        ).eval()
    expected = replica_of(copy.deepcopy(model))(image)
    with kernels_run() as ran:
        result = replica_of(agrikern.accelerate(model))(image)
    assert error(result, expected) < 1e-5
    assert ({"gates", "atrous", "depthwise"} if pasted else {"conv", "pyramid"}) <= set(ran)


def test_sync_batch_norm_is_left_to_pytorch_and_keeps_its_activation():
    """PyTorch shares the statistics itself, on GPUs only."""
    block = torch.nn.SyncBatchNorm.convert_sync_batchnorm(agrikern.layers.CNAM(4, 8))
    seen, x = [], torch.randn(2, 4, 5, 5)
    with patch.object(torch.nn.SyncBatchNorm, "forward", lambda _, z: seen.append(z) or z):
        y = torch.nn.functional.silu(block.conv(x))
        assert error(block(x), y * (y / 8).sigmoid()) < 1e-6
    assert len(seen) == 2
