"""Compiles each launch of every op's first case, as its launcher specialises it, for five cards."""

import math
import os
import re
import subprocess
from itertools import product

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import agrikern
from agrikern.ops.activation import KINDS
from agrikern.ops.conv import cases as conv_cases
from agrikern.ops.dispatch import GPU_DTYPES, OPS
from agrikern.parity import first_use, rule
from agrikern.runtime import cuda_launch, triton_launch
from agrikern.testing.catalog import select
from tests.ops.test_conv import conv_precision

ARCHITECTURES = (75, 80, 86, 90, 120)
LEAST_SHARED = 64 * 1024
GEMMS = ("conv_kernel", "weight_gradient_kernel")
H100 = triton_launch.ASSUMED_CARD


def targets():
    """The suite has time for each card in one dtype. AGRIKERN_ALL_TARGETS=1 takes every pair."""
    if os.environ.get("AGRIKERN_ALL_TARGETS") == "1":
        return list(product(ARCHITECTURES, GPU_DTYPES))
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float16, torch.bfloat16)
    return list(zip(ARCHITECTURES, dtypes, strict=True))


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


def disassembled(code, path):
    path.write_bytes(code)
    return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)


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
        monkeypatch.setattr(f"agrikern.{user}.backend_for", lambda _: "gpu")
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


@pytest.mark.parametrize(("architecture", "dtype"), targets(), ids=str)
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_compiles_without_spills(op, architecture, dtype, monkeypatch, tmp_path):
    launches = compiled_launches(op.cases[0], architecture, dtype, monkeypatch)
    assert launches or architecture < 80
    for name, code, shared in launches:
        assert shared <= LEAST_SHARED, name
        assert spilled_bytes(code, tmp_path / "kernel.cubin") == 0, name


NARROW = {
    # These read no map, but partial sums, planes of one channel, or weights that they transpose.
    "table_kernel": 32,
    "coefficients_kernel": 32,
    "merge_kernel": 32,
    "depthwise_sum_blocks": 32,
    "logits_kernel": 32,
    "conv_gradient_kernel": 32,
    "local_mean_kernel": 32,
    "cast_tensors": 32,
    "tap_gradient_kernel": 32,
    # These read one vector for each row and column of a map.
    "strip_conv_kernel": 32,
    "conv_gradients_kernel": 32,
    "merge_gradients_kernel": 32,
    # A thread has four channels: on an H100 that was faster than eight.
    "depthwise_forward": 64,
    "depthwise_weight_gradient": 64,
}


@pytest.mark.parametrize(
    "name",
    [
        "norm_act/p3",
        "conv/upsample-concat-p3",
        "depthwise/ghost-p3",
        "gates/*p3",
        "op/eca/p3",
        "coordinate/p3",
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
    launches = compiled_launches(case, 90, torch.float16, monkeypatch, H100.shared_bytes)
    for kernel, code, _ in launches:
        assert spilled_bytes(code, path) == 0, kernel
        sass = disassembled(code, path)
        widths = {
            int(bits or 32)
            for bits in re.findall(r"LDG(?:STS)?\.E(?:\.BYPASS|\.LTC\w+)*(?:\.(64|128))?", sass)
        }
        assert max(widths) >= NARROW.get(kernel.partition("<")[0], 128), kernel
        has_dot = kernel in GEMMS or ("criss" in name and kernel != "delta_kernel")
        assert bool(re.search(r"HG?MMA", sass)) == has_dot, kernel


def compiled_programs(case, dtype, monkeypatch):
    """The name and compiled stages of each Triton launch, for an H100."""
    programs = []

    def keeping(kernel, *args, warmup=triton.JITFunction.warmup, **kwargs):
        compiled = warmup(kernel, *args, **kwargs)
        programs.append((kernel.__name__, compiled.asm))
        return compiled

    monkeypatch.setattr(triton.JITFunction, "warmup", keeping)
    compiled_launches(case, 90, dtype, monkeypatch, H100.shared_bytes)
    return programs


def tile_access_bytes(ttgir):
    """Of one thread, for each access to a tile of half precision in global memory.

    It leaves out a tile with fewer than 8 values for each of 128 threads: a narrow filter.
    """
    layouts = dict(re.findall(r"(#\w+) = #ttg\.blocked<{sizePerThread = \[([\d, ]+)\]", ttgir))
    access = r"(?:tt\.load|tt\.store|async_copy_global_to_local) .*?"
    found = re.findall(access + r"tensor<((?:\d+x){2,})!tt\.ptr<f16>, (#\w+)>", ttgir)
    return [
        2 * max(map(int, layouts[layout].split(",")))
        for shape, layout in found
        if math.prod(map(int, shape.split("x")[:-1])) >= 8 * 128
    ]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("channels", [8, 24, 40])
def test_convs_and_norms_move_16_bytes_at_a_time(channels, size, monkeypatch):
    """Triton by itself would do so only for multiples of 16 channels."""
    shapes = [(8, channels, 80, 80), (8, channels, 40, 40)][: 2 if size == 1 else 1]
    case = conv_cases.case("", shapes, channels, (size, size), residual=True)
    widths = {}
    for name, stages in compiled_programs(case, torch.float16, monkeypatch):
        widths.setdefault(name, set()).update(tile_access_bytes(stages["ttgir"]))
    streaming = {"conv_kernel", "forward_kernel", "gradient_sums_kernel", "backward_kernel"}
    streaming |= {"moments_kernel"} if size > 1 else {*GEMMS, "sum_squares_kernel"}
    assert {name: widths[name] for name in streaming} == {name: {16} for name in streaming}


@pytest.mark.parametrize(
    ("architecture", "shared_bytes", "dtype", "wide"),
    [
        (86, LEAST_SHARED, torch.float16, False),
        (90, LEAST_SHARED, torch.float32, False),
        (90, H100.shared_bytes, torch.float16, True),
        (120, 99 * 1024, torch.bfloat16, False),
    ],
)
def test_largest_conv_tiles_fit_the_card(
    architecture, shared_bytes, dtype, wide, monkeypatch, tmp_path
):
    if wide:
        monkeypatch.setattr("agrikern.ops.conv.gemm.MAX_NARROW_ELEMENTS", 0)
    case = conv_cases.case("", [(8, 256, 20, 20), (8, 256, 40, 40)], 256, residual=True)
    launches = compiled_launches(case, architecture, dtype, monkeypatch, shared_bytes)
    assert {name for name, _, _ in launches} >= set(GEMMS)
    for name, code, shared in launches:
        assert shared <= shared_bytes, name
        assert spilled_bytes(code, tmp_path / "kernel.cubin") == 0, name


@pytest.mark.parametrize("activation", KINDS)
def test_largest_conv_tile_has_room_for_each_activation(activation, monkeypatch, tmp_path):
    case = conv_cases.case("", [(8, 64, 80, 80)], 128, (3, 3), activation)
    launches = compiled_launches(case, 90, torch.float16, monkeypatch, H100.shared_bytes)
    (code,) = [code for name, code, _ in launches if name == "conv_kernel"]
    assert spilled_bytes(code, tmp_path / "kernel.cubin") == 0


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.float32, "ieee"), (torch.float32, "tf32"), (torch.float16, "tf32")],
)
def test_only_half_precision_and_tf32_are_approximate(dtype, precision, monkeypatch, tmp_path):
    with conv_precision(precision):
        programs = compiled_programs(OPS["conv"].cases[0], dtype, monkeypatch)
    for name, stages in programs:
        assert spilled_bytes(stages["cubin"], tmp_path / "kernel.cubin") == 0, name
        is_tf32 = name in GEMMS and (dtype, precision) == (torch.float32, "tf32")
        assert (".tf32" in stages["ptx"]) == is_tf32, name
    with_tanh = {name for name, stages in programs if "tanh.approx" in stages["ptx"]}
    with_silu = {"conv_kernel", "forward_kernel", "gradient_sums_kernel", "backward_kernel"}
    assert with_tanh == (with_silu if dtype is torch.float16 else set())
