"""What a traced forward computes with. A token answers no question about its shape or values."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor


class Recorder(Protocol):
    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
    def unpack(self, token: "Token", count: int) -> list["Token"]: ...
    def refuse(self, reason: str) -> NoReturn: ...


def shape_of(x: Tensor) -> torch.Size:
    return x.shape


def dtype_of(x: Tensor) -> torch.dtype:
    return x.dtype


def device_of(x: Tensor) -> torch.device:
    return x.device


def _unpacked_count(frame: FrameType) -> int | None:
    """Of the names in `a, b = token`, if that is what the frame is running."""
    instructions = dis.get_instructions(frame.f_code)
    running = next((x for x in instructions if x.offset == frame.f_lasti), None)
    return running.argval if running and running.opname == "UNPACK_SEQUENCE" else None


def _recorded(function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: "Token", *others: Any) -> Any:
        return self.recorder.apply(
            function, *((*others, self) if is_reflected else (self, *others))
        )

    return method


def _refused(what: str) -> Any:
    def method(self: Any, *_: Any) -> NoReturn:
        self.recorder.refuse(f"its forward {what}")

    return method


class Token(Tensor):
    """Stands for a tensor, a size or a tuple of those. PyTorch takes it for any of them."""

    recorder: Recorder
    is_size = False
    is_rank = False  # or computed from one alone

    shape = property(_recorded(shape_of))  # type: ignore[assignment]
    dtype = property(_recorded(dtype_of))  # type: ignore[assignment]
    device = property(_recorded(device_of))  # type: ignore[assignment]
    ndim = property(_recorded(Tensor.dim))  # type: ignore[assignment]
    __bool__ = _refused("branches on the size or the values of a tensor")
    __len__ = __int__ = __index__ = __float__ = _refused("needs a size or a value as a number")
    __hash__ = __repr__ = _refused("looks a tensor or a size up, or prints it")

    def __iter__(self) -> Iterator[Any]:
        count = _unpacked_count(sys._getframe(1))
        if count is None or count < 2:
            self.recorder.refuse("its forward loops over a tensor, or over what a child returns")
        return iter(self.recorder.unpack(self, count))

    def __format__(self, _: str) -> str:
        """For the message of an assertion."""
        return "?" if self.is_rank else repr(self)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(Token, f"__{_name}__", _recorded(getattr(operator, _name)))
    setattr(Token, f"__r{_name}__", _recorded(getattr(operator, _name), is_reflected=True))
    setattr(Token, f"__i{_name}__", _recorded(getattr(operator, f"i{_name}")))
for _name in ("neg", "eq", "ne", "lt", "le", "gt", "ge", "getitem"):
    setattr(Token, f"__{_name}__", _recorded(getattr(operator, _name)))


class Attribute:
    """Stands for a dtype or a device, which a forward may only pass on."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Makes PyTorch's parser take it. The recorder gets the call first."""
        return NotImplemented

    __eq__ = __ne__ = __hash__ = __repr__ = __getattr__ = _refused("depends on a dtype or a device")
