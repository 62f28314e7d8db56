"""Compiles each launch of every op's first case, as its launcher specialises it, for five cards."""

import re
import subprocess

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import agrikern
from agrikern.ops.dispatch import GPU_DTYPES, OPS
from agrikern.parity import first_use, rule
from agrikern.runtime import cuda_launch, triton_launch
from agrikern.testing.catalog import select

ARCHITECTURES = (75, 80, 86, 90, 120)
LEAST_SHARED = 64 * 1024
H100 = triton_launch.ASSUMED_CARD


class Cast(rule.Setting):
    """Autocast's dtypes by hand, since meta tensors have none: half maps and convs, fp32 norms."""

    autocast = False

    def module(self, module):
        module = super().module(module)
        for norm in module.modules():
            if isinstance(norm, torch.nn.BatchNorm2d) and self.mode == "training":
                norm.float()
        return module


class Driver:
    """Just enough of Triton's driver to compile."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def spilled_bytes(code, path):
    path.write_bytes(code)
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True
    )
    (stack,), (local,) = (re.findall(rf"{kind}:(\d+)", usage) for kind in ("STACK", "LOCAL"))
    return int(stack) + int(local)


def compiled_launches(case, architecture, dtype, monkeypatch, shared_bytes=LEAST_SHARED):
    """The name, machine code and shared bytes of each, at inference and in training."""
    launches = []

    def triton_launcher(kernel, grid):
        def compile_only(*args, **kwargs):
            compiled = kernel.warmup(*args, grid=grid, **kwargs)
            launches.append((kernel.__name__, compiled.asm["cubin"], compiled.metadata.shared))

        return compile_only

    def cuda_launcher(launch, on):
        code, _ = cuda_launch.compile_kernel(launch.kernel, divmod(architecture, 10))
        launches.append((launch.kernel.name, code, launch.shared_bytes))

    triton.runtime.driver.set_active(Driver(architecture))
    monkeypatch.setattr(triton.JITFunction, "__getitem__", triton_launcher)
    monkeypatch.setattr(cuda_launch, "submit", cuda_launcher)
    for user in ("ops.dispatch", "ops.conv.planning"):
        monkeypatch.setattr(f"agrikern.{user}.side_for", lambda _: "gpu")
    monkeypatch.setattr(first_use, "passed", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(architecture, 10))
    card = H100._replace(shared_bytes=shared_bytes, capability=divmod(architecture, 10))
    monkeypatch.setattr(triton_launch, "ASSUMED_CARD", card)

    module, inputs = case.build(8 if case.timed else None)
    for mode in ("inference", "training"):
        setting = Cast(torch.device("meta"), dtype, mode)
        with agrikern.use_backend("gpu"), setting.forward_pass():
            outputs = rule.float_tensors(setting.module(module)(*setting.inputs(inputs, True)))
        if mode == "training" and case.trainable:
            torch.autograd.backward(outputs, [torch.zeros_like(y) for y in outputs])
    return set(launches)


@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_compiles_without_spills(op, architecture, dtype, monkeypatch, tmp_path):
    launches = compiled_launches(op.cases[0], architecture, dtype, monkeypatch)
    assert launches or architecture < 80
    for name, code, shared in launches:
        assert shared <= LEAST_SHARED, name
        assert spilled_bytes(code, tmp_path / "kernel.cubin") == 0, name


# Two of CBAM's read planes of one channel, and two others have no registers for more than 8 bytes.
NARROW = {
    "logits_kernel": 32,
    "conv_gradient_kernel": 32,
    "depthwise_weight_gradient": 64,
    "blend_backward_kernel": 64,
}


@pytest.mark.parametrize(
    "name",
    [
        "norm_act/p3",
        "conv/upsample-concat-p3",
        "depthwise/ghost-p3",
        "gates/*p3",
        "criss_cross/p3",
        "bifpn/p3",
        "atrous/*p3",
        "max_pool/p2",
        "encoding/p3",
        "pyramid/*",
        "simam-p3",
        "nam-p3",
    ],
)
def test_real_sizes_load_16_bytes_at_a_time_and_use_tensor_cores(name, monkeypatch, tmp_path):
    case, path = select([name], timed=True)[0], tmp_path / "kernel.cubin"
    for kernel, code, _ in compiled_launches(case, 90, torch.float16, monkeypatch):
        assert spilled_bytes(code, path) == 0, kernel
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
        widths = {
            int(bits or 32)
            for bits in re.findall(r"LDG(?:STS)?\.E(?:\.BYPASS|\.LTC\w+)*(?:\.(64|128))?", sass)
        }
        assert max(widths) >= NARROW.get(kernel.partition("<")[0], 128), kernel
        has_dot = kernel == "pointwise_kernel" or ("criss" in name and kernel != "delta_kernel")
        assert bool(re.search(r"HG?MMA", sass)) == has_dot, kernel
