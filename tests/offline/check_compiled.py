"""Compiles each launch of every op's first case, as its launcher specialises it, for five cards."""

import re
import subprocess

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import agrikern
from agrikern.runtime import backend, cuda_launch, first_use, parity
from agrikern.runtime.op import GPU_DTYPES, OPS

ARCHITECTURES = (75, 80, 86, 90, 120)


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


@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_compiles_without_spills(op, architecture, dtype, monkeypatch, tmp_path):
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
    monkeypatch.setattr(backend, "gpu_kernels_take_cpu_tensors", True)
    monkeypatch.setattr(first_use, "passed", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(architecture, 10))
    for user in ("runtime.op", *(f"ops.{name}.gpu" for name in OPS)):
        monkeypatch.setattr(
            f"agrikern.{user}.is_ampere_or_newer", lambda _: architecture >= 80, raising=False
        )

    module, inputs = op.cases[0].build()
    for mode in ("inference", "training"):
        setting = parity.Setting(dtype=dtype, mode=mode)
        with agrikern.use_backend("gpu"), setting.forward_pass():
            outputs = parity.float_tensors(setting.module(module)(*setting.inputs(inputs, True)))
        if mode == "training":
            torch.autograd.backward(outputs, [torch.zeros_like(y) for y in outputs])

    assert launches or architecture < 80
    for name, code, shared in set(launches):
        assert shared <= 64 * 1024, name
        assert spilled_bytes(code, tmp_path / "kernel.cubin") == 0, name
