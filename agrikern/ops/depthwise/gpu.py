"""Launches runtime/cuda_sources/depthwise.cu."""

import ctypes

import torch
from torch import Tensor

from agrikern.ops.norm import Epilogue
from agrikern.runtime import cuda_launch
from agrikern.runtime.cuda_launch import TYPES, Kernel, Launch, Map, Parameter, widest_pack
from agrikern.runtime.triton_launch import MULTIPROCESSORS, TARGET_BLOCKS, ceil_div

STRIP = 4  # kStrip
THREADS = 128
SLAB_BYTES = 128  # one line of each pixel
SIZES = ("batch", "channels", "height", "width", "out_height", "out_width", "packs")


class EpilogueArgs(ctypes.Structure):
    _fields_ = (
        *((name, Parameter) for name in ("mean", "var", "weight", "bias")),
        *(("eps", ctypes.c_float), ("slope", ctypes.c_float), ("activation", ctypes.c_int)),
        ("multiplies", ctypes.c_int),
    )


class DepthwiseArgs(ctypes.Structure):
    _fields_ = (
        *((name, Map) for name in ("x", "residual", "out", "copy_residual", "copy")),
        *(("weight", Parameter), ("epilogue", EpilogueArgs)),
        *((name, ctypes.c_int) for name in (*SIZES, "flipped", "spread")),
    )


class WeightGradientArgs(ctypes.Structure):
    _fields_ = (
        *(("x", Map), ("grad", Map), ("partial", ctypes.c_void_p)),
        *((name, ctypes.c_int) for name in SIZES),
    )


def _slabs(x: Tensor, pack: int) -> tuple[int, int]:
    """The packs in a block's slab of channels, and the number of slabs."""
    packs = min(x.shape[1] // pack, SLAB_BYTES // (pack * x.element_size()), 32)
    return packs, ceil_div(x.shape[1], packs * pack)


def _kernel(name: str, x: Tensor, *options: int) -> Kernel:
    return Kernel(
        "depthwise.cu", f"depthwise_{name}<{', '.join(map(str, (TYPES[x.dtype], *options)))}>"
    )


def forward(
    x: Tensor,
    weight: Tensor,
    stride: int,
    epilogue: Epilogue,
    residual: Tensor | None,
    out: Tensor,
    concat_with_input: bool = False,
    transposed: bool = False,
) -> None:
    copy = copy_residual = None
    if concat_with_input:
        copy, out = out.chunk(2, 1)
        if residual is not None:
            copy_residual, residual = residual.chunk(2, 1)
    maps = x, residual, out, copy_residual, copy
    size = weight.shape[2]
    pack = widest_pack(*maps)
    packs, slabs = _slabs(x, pack)
    vectors = [None if t is None else t.contiguous() for t in (weight, *epilogue.tensors)]
    taps, *norm = map(Parameter.of, vectors)
    activation = epilogue.activation.slope, epilogue.activation.code
    finish = EpilogueArgs(*norm, epilogue.eps, *activation, epilogue.multiplies)
    sizes = *x.shape, *out.shape[2:], packs, transposed, transposed and stride == 2
    arguments = DepthwiseArgs(*map(Map.of, maps), taps, finish, *sizes)
    strips, per_block = len(out) * out.shape[2] * ceil_div(out.shape[3], STRIP), THREADS // packs
    if strips * slabs < MULTIPROCESSORS * per_block:  # one warp a block, to reach more of them
        per_block = 32 // packs
    kernel = _kernel("forward", x, pack, size, 1 if transposed else stride)
    blocks, shared = ceil_div(strips, per_block) * slabs, 4 * (size * size + 3) * packs * pack
    cuda_launch.submit(Launch(kernel, blocks, per_block * packs, shared, arguments), x)


def input_gradient(
    grad: Tensor, weight: Tensor, stride: int, direct: Tensor | None, out: Tensor
) -> Tensor:
    forward(grad, weight, stride, Epilogue(), direct, out, transposed=True)
    return out


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    size, pack = weight.shape[2], min(widest_pack(x, grad), 4)  # 7 × 4 sums beside a 7 × 4 window
    packs, slabs = _slabs(x, pack)
    teams = max(256 // (packs * size), 1)
    blocks = min(ceil_div(len(grad) * grad.shape[2], teams), ceil_div(TARGET_BLOCKS, slabs))
    partial = x.new_empty((blocks, *weight.shape), dtype=torch.float32)
    sizes = *x.shape, *grad.shape[2:], packs
    arguments = WeightGradientArgs(Map.of(x), Map.of(grad), partial.data_ptr(), *sizes)
    kernel, threads = _kernel("weight_gradient", x, pack, size, stride), teams * packs * size
    cuda_launch.submit(
        Launch(kernel, blocks * slabs, threads, 4 * size * pack * threads, arguments), x
    )
    return partial.sum(0)
