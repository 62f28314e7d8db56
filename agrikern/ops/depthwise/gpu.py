"""Launches runtime/cuda_sources/depthwise.cu."""

import ctypes
from enum import IntEnum

import torch
from torch import Tensor

from agrikern.ops.depthwise.taps import empty_taps, tap_strides
from agrikern.ops.norm import NO_EPILOGUE, Epilogue
from agrikern.runtime import cuda_launch
from agrikern.runtime.cuda_cast import copy_all
from agrikern.runtime.cuda_launch import SHARED_BYTES, Kernel, Launch, Map, widest_pack
from agrikern.runtime.maps import cast, new_map
from agrikern.runtime.triton_launch import card_of, ceil_div

SOURCE = "depthwise.cu"
SPAN = 8  # kSpan
THREADS = 128
MAX_PACK = 4  # channels a thread. With 8, its window and its sums leave room for too few warps.
MAX_ELEMENTS = 2**31  # the kernels count their threads in 32 bits
# The weight gradient's blocks. 64 channels of half precision fill one 128-byte line.
SLAB_CHANNELS = 64
SLAB_THREADS = 512


class Ending(IntEnum):
    PLAIN = 0
    RESIDUAL = 1
    GHOST = 2
    GATED = 3


class Sizes(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in ("batch", "channels", "height", "width", "out_height", "out_width")
    )

    @classmethod
    def of(cls, x: Tensor, out: Tensor) -> "Sizes":
        return cls(*x.shape, *out.shape[2:])


class EpilogueArgs(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("mean", "var", "weight", "bias")),
        ("eps", ctypes.c_float),
        ("slope", ctypes.c_float),
    )


class ForwardArgs(ctypes.Structure):
    _fields_ = (
        *((name, Map) for name in ("x", "residual", "out", "second_residual", "second_out")),
        ("taps", ctypes.c_void_p),
        ("epilogue", EpilogueArgs),
        ("sizes", Sizes),
        ("flipped", ctypes.c_int),
    )


class StridedGradientArgs(ctypes.Structure):
    _fields_ = (("grad", Map), ("grad_x", Map), ("taps", ctypes.c_void_p), ("sizes", Sizes))


class WeightGradientArgs(ctypes.Structure):
    _fields_ = (
        ("x", Map),
        ("grad", Map),
        ("partial", ctypes.c_void_p),
        ("sizes", Sizes),
        ("packs", ctypes.c_int),
    )


class SumArgs(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("partial", "grad_weight", "grad_bias")),
        *((name, ctypes.c_int) for name in ("blocks", "channels", "size")),
        *((name, ctypes.c_int) for name in ("channel_stride", "row_stride", "column_stride")),
    )


def refusal(x: Tensor) -> str | None:
    return "a map of 2³¹ values or more" if x.numel() >= MAX_ELEMENTS else None


def _address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def _taps(weight: Tensor, like: Tensor) -> Tensor:
    """A program hands its weights over packed, and then this launches nothing."""
    is_packed = weight.dtype is like.dtype and weight.stride() == tap_strides(weight.shape)
    if is_packed and weight.data_ptr() % (MAX_PACK * weight.element_size()) == 0:
        return weight
    taps = empty_taps(weight, like)
    copy_all([weight], [taps])
    return taps


def _strips(x: Tensor, length: int) -> int:
    batch, _, height, width = x.shape
    return batch * height * ceil_div(width, length)


def _stencil_grid(out: Tensor, length: int, widest: int) -> tuple[int, int, int]:
    """The pack, the blocks and their threads, for strips of this length.

    On an H100, packs of 2 are the faster under 32 channels, and where packs of 4 would leave
    multiprocessors idle.
    """
    channels = out.shape[1]
    strips = _strips(out, length)
    one_wave = card_of(out.device).multiprocessors * THREADS
    is_large = channels >= 32 and strips * channels >= MAX_PACK * one_wave
    pack = min(widest, MAX_PACK if is_large else 2)
    count = strips * channels // pack
    threads = THREADS if count >= one_wave else THREADS // 2
    return pack, ceil_div(count, threads), threads


def _convolve(
    ending: Ending,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    *,
    stride: int = 1,
    epilogue: Epilogue = NO_EPILOGUE,
    residual: Tensor | None = None,
    second_residual: Tensor | None = None,
    second_out: Tensor | None = None,
    flipped: bool = False,
) -> None:
    taps = _taps(weight, x)
    dtypes = {vector.dtype for vector in epilogue.tensors if vector is not None}
    dtype = x.dtype if dtypes <= {x.dtype} else torch.float32
    vectors = [None if v is None else cast(v, dtype).contiguous() for v in epilogue.tensors]
    maps = x, residual, out, second_residual, second_out
    pack, blocks, threads = _stencil_grid(out, SPAN // stride, widest_pack(*maps))
    activation = epilogue.activation
    options = x.dtype, dtype, pack, weight.shape[2], stride, activation.code, ending.value
    arguments = ForwardArgs(
        *map(Map.of, maps),
        taps=taps.data_ptr(),
        epilogue=EpilogueArgs(*map(_address, vectors), eps=epilogue.eps, slope=activation.slope),
        sizes=Sizes.of(x, out),
        flipped=flipped,
    )
    kernel = Kernel.of(SOURCE, "depthwise_forward", *options)
    cuda_launch.submit(Launch(kernel, blocks, threads, 0, arguments), x)


def forward(
    x: Tensor,
    weight: Tensor,
    stride: int,
    epilogue: Epilogue,
    residual: Tensor | None,
    out: Tensor,
    concat_with_input: bool = False,
) -> None:
    """With `concat_with_input`, `out` takes (x ‖ the result) + residual."""
    ending = Ending.PLAIN if residual is None else Ending.RESIDUAL
    second_out = second_residual = None
    if epilogue.multiplies:
        ending = Ending.GATED
    elif concat_with_input:
        ending = Ending.GHOST
        second_out, out = out.chunk(2, 1)
        if residual is not None:
            second_residual, residual = residual.chunk(2, 1)
    _convolve(
        ending,
        x,
        weight,
        out,
        stride=stride,
        epilogue=epilogue,
        residual=residual,
        second_residual=second_residual,
        second_out=second_out,
    )


def input_gradient(
    grad: Tensor, weight: Tensor, stride: int, direct: Tensor | None, out: Tensor
) -> Tensor:
    """`direct` is the gradient that reaches the input without the conv, at stride 1."""
    if stride == 1:
        ending = Ending.PLAIN if direct is None else Ending.RESIDUAL
        _convolve(ending, grad, weight, out, residual=direct, flipped=True)
        return out
    taps = _taps(weight, grad)
    pack, blocks, threads = _stencil_grid(out, SPAN, widest_pack(grad, out))
    arguments = StridedGradientArgs(
        grad=Map.of(grad), grad_x=Map.of(out), taps=taps.data_ptr(), sizes=Sizes.of(out, grad)
    )
    kernel = Kernel.of(SOURCE, "depthwise_strided_gradient", grad.dtype, pack, weight.shape[2])
    cuda_launch.submit(Launch(kernel, blocks, threads, 0, arguments), grad)
    return out


def weight_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, stride: int, grad_bias: Tensor | None = None
) -> Tensor:
    """In the weight's own dtype and layout. `grad_bias`, in fp32, is filled if it is given."""
    channels, _, size, _ = weight.shape
    with_bias = int(grad_bias is not None)
    pack = min(widest_pack(x, grad), MAX_PACK)
    packs = min(channels, SLAB_CHANNELS) // pack
    slabs = ceil_div(channels, packs * pack)
    thread_bytes = 4 * (size + with_bias) * pack
    teams = min(SLAB_THREADS, SHARED_BYTES // thread_bytes) // (packs * size)
    threads = teams * packs * size
    # More blocks than one wave only lengthen the sum over them.
    one_wave = max(card_of(x.device).multiprocessors // slabs, 1)
    blocks = min(ceil_div(_strips(grad, SPAN // stride), teams), one_wave)
    partial = x.new_empty((blocks, (size * size + with_bias) * channels), dtype=torch.float32)
    arguments = WeightGradientArgs(
        x=Map.of(x),
        grad=Map.of(grad),
        partial=partial.data_ptr(),
        sizes=Sizes.of(x, grad),
        packs=packs,
    )
    kernel = Kernel.of(SOURCE, "depthwise_weight_gradient", x.dtype, pack, size, stride, with_bias)
    launch = Launch(kernel, blocks * slabs, threads, thread_bytes * threads, arguments)
    cuda_launch.submit(launch, x)
    return _sum_blocks(partial, weight, grad_bias)


def _sum_blocks(partial: Tensor, weight: Tensor, grad_bias: Tensor | None) -> Tensor:
    blocks, count = partial.shape
    grad_weight = torch.empty_like(weight)
    channel_stride, _, row_stride, column_stride = grad_weight.stride()
    arguments = SumArgs(
        partial=partial.data_ptr(),
        grad_weight=grad_weight.data_ptr(),
        grad_bias=_address(grad_bias),
        blocks=blocks,
        channels=weight.shape[0],
        size=weight.shape[2],
        channel_stride=channel_stride,
        row_stride=row_stride,
        column_stride=column_stride,
    )
    threads = 32 * min(blocks, 16)
    kernel = Kernel.of(SOURCE, "depthwise_sum_blocks", weight.dtype)
    launch = Launch(kernel, ceil_div(count, 32), threads, 4 * threads, arguments)
    cuda_launch.submit(launch, partial)
    return grad_weight


def gated_gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor,
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """Of x, the weight, the bias and the gate, where `needs` asks for them."""
    needs_grad_x, needs_grad_weight, needs_grad_bias, _ = needs
    taps = _taps(weight, x)
    grad_z = new_map(x)
    grad_gate = new_map(x)
    _convolve(
        Ending.GATED,
        x,
        taps,
        grad_gate,
        epilogue=Epilogue(bias=bias),
        residual=grad,
        second_residual=gate,
        second_out=grad_z,
    )
    grad_x = input_gradient(grad_z, taps, 1, None, new_map(x)) if needs_grad_x else None
    grad_weight = grad_bias = None
    if needs_grad_bias:
        grad_bias = x.new_empty(len(weight), dtype=torch.float32)
    if needs_grad_weight or needs_grad_bias:
        grad_weight = weight_gradient(grad_z, x, weight, 1, grad_bias)
    return grad_x, grad_weight, grad_bias, grad_gate
