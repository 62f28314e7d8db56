"""Feature maps: their strides, and the argument checks that every op shares."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from agrikern.runtime.backend import autocast_dtype

# The PyTorch functions with which launchers ask for uninitialised tensors.
ALLOCATORS = (torch.empty, torch.empty_strided, torch.empty_like, Tensor.new_empty)
HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def pixel_stride(x: Tensor) -> int | None:
    """The distance between pixels, if channels adjoin and pixels are evenly spaced.

    That is the one layout that kernels read: channels-last, or a channel slice of it.
    """
    batch, channels, height, width = x.shape
    if x.is_contiguous(memory_format=torch.channels_last):
        return channels
    image, channel, row, pixel = x.stride()
    step = pixel if width > 1 else row if height > 1 else image if batch > 1 else channels
    even = (
        (channel == 1 or channels == 1)
        and (row == width * step or height == 1)
        and (image == height * width * step or batch == 1)
    )
    return step if even and step >= channels else None


def is_channels_last(x: Tensor) -> bool:
    """Whether PyTorch's own ops would answer this 4-D tensor in channels-last."""
    _, channel, row, pixel = x.stride()
    return 0 < channel <= pixel and channel < row


def is_unsafe_in_channels_last(weight: Tensor, stride: Sequence[int]) -> bool:
    """oneDNN 3 writes past its workspace for this weight's gradient, given a channels-last input:
    that of a strided 1×1 conv with less than a vector of input channels."""
    return weight.shape[2:] == (1, 1) and max(stride) > 1 and weight.shape[1] < 16


def new_map(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """An uninitialised channels-last map with the dtype and device of `like`."""
    batch, channels, height, width = shape or like.shape
    strides = (height * width * channels, 1, width * channels, channels)
    x = torch.empty_strided(
        (batch, channels, height, width), strides, dtype=like.dtype, device=like.device
    )
    return with_huge_pages(x) if x.nbytes >= 2 * HUGE_PAGE else x


def new_nchw(like: Tensor) -> Tensor:
    """An uninitialised contiguous tensor."""
    return with_huge_pages(like.new_empty(like.shape))


class MapSpec(NamedTuple):
    """All that a kernel needs to know of a map, but its address."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    stride: int  # between pixels

    def dense(self, shape: Sequence[int] | None = None) -> "MapSpec":
        """What `new_map` makes."""
        shape = tuple(shape or self.shape)
        return self._replace(shape=shape, stride=shape[1])

    def half(self) -> "MapSpec":
        """Either half of the channels, in place."""
        batch, channels, height, width = self.shape
        return self._replace(shape=(batch, channels // 2, height, width))

    def allocator(self) -> Callable[[], Tensor]:
        """Makes uninitialised dense maps."""
        _, channels, height, width = self.shape
        strides = (height * width * channels, 1, width * channels, channels)
        new = partial(
            torch.empty_strided, self.shape, strides, dtype=self.dtype, device=self.device
        )
        is_large = prod(self.shape) * self.dtype.itemsize >= 2 * HUGE_PAGE
        return (lambda: with_huge_pages(new())) if is_large and self.device.type == "cpu" else new


def storage_address(x: Tensor) -> int:
    """Equal for tensors that share memory."""
    return x.untyped_storage().data_ptr()


def is_map(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point()


def advise_huge_pages(address: int, size: int) -> None:
    """A large block comes fresh from the system, and faulting it in 4 KB at a time can cost more
    than the kernel that fills it. NumPy gives the same advice. Linux is free to ignore it."""
    if size >= 2 * HUGE_PAGE and _libc:
        start = address + -address % mmap.PAGESIZE
        length = address + size - start
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def with_huge_pages(x: Tensor) -> Tensor:
    if x.nbytes >= 2 * HUGE_PAGE and x.is_cpu:
        advise_huge_pages(x.data_ptr(), x.nbytes)
    return x


def check_floating(name: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if not x.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")
    return x


def check_map(name: str, x: object) -> None:
    if (tensor := check_floating(name, x)).ndim != 4:
        raise ValueError(f"{name} must have 4 dimensions, got shape {tuple(tensor.shape)}")


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int],
    device: torch.device,
    dtypes: Sequence[torch.dtype],
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
    if value.device != device:
        raise ValueError(f"{name} must be on {device}, as the input is, got {value.device}")
    if value.dtype not in dtypes:
        wanted = " or ".join(map(str, dict.fromkeys(dtypes)))
        raise TypeError(f"{name} must have dtype {wanted}, got {value.dtype}")


def companion_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """What parameters may be beside an input of `dtype`: half inputs allow fp32 ones too."""
    return (dtype, torch.float32) if dtype.itemsize == 2 else (dtype,)


def matmul_dtypes(x: Tensor) -> tuple[torch.dtype, tuple[torch.dtype, ...]]:
    """The dtype of a conv or matmul of x, and the dtypes that its other operands may have."""
    if dtype := autocast_dtype(x):
        return dtype, (torch.float32, torch.float16, torch.bfloat16)
    return x.dtype, (x.dtype,)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def widened(x: Tensor) -> Tensor:
    """In fp32 at least."""
    return cast(x, torch.promote_types(x.dtype, torch.float32))


def pixel_rows(x: Tensor) -> Tensor:
    """A channels-last map as a view of shape [B, H·W, C]."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)
