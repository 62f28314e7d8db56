"""Wraps a class's forward, so that an instance with the flag runs its program instead.

That survives the hosts' `fuse()`, deep copies and pickling, which replacing modules or binding
methods to instances does not.
"""

import functools
from types import FunctionType
from typing import Any

import torch
from torch import nn

from agrikern.recognize.modules import FLAG, Method, unwrapped
from agrikern.runtime.backend import compiles_kernels
from agrikern.runtime.maps import is_map
from agrikern.swap.region import DECLINED, Programs, enter, has_global_hooks
from agrikern.swap.sequential import Sequential


def wrap(cls: type, name: str, with_ops: Method | None = None) -> None:
    """Does nothing to a method that is wrapped already.

    Under `torch.compile`, `with_ops` stands in for the method unless it gives None.
    """
    method = getattr(cls, name)
    if unwrapped(method) is not method:
        return
    if not hasattr(cls, FLAG):
        setattr(cls, FLAG, False)
    cls._replicate_for_data_parallel = _replicate  # type: ignore[attr-defined]
    setattr(cls, name, _wrapped(method, with_ops))


def _replicate(self: nn.Module) -> nn.Module:
    """DataParallel makes new replicas for each call, so they use the original's programs."""
    Programs.of(self)
    return nn.Module._replicate_for_data_parallel(self)


def _wrapped(plain: FunctionType, with_ops: Method | None) -> FunctionType:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if with_ops is not None and len(args) == 1 and not kwargs and _takes_ops(self, args[0]):
                result = with_ops(self, args[0])
                if result is not None:
                    return result
        elif (
            args
            and self._agrikern
            and ((len(args) == 1 and not kwargs) or _are_defaults(plain, args[1:], kwargs))
        ):
            result = enter(self, plain, args[0])
            if result is not DECLINED:
                return result
        return plain(self, *args, **kwargs)

    functools.update_wrapper(forward, plain)
    forward.__dict__.update(plain=plain, wrapper=forward)
    return forward  # type: ignore[return-value]


def _takes_ops(block: Any, x: Any) -> bool:
    maps = x if type(x) is list or type(x) is tuple else (x,)
    return (
        block._agrikern is not False
        and len(maps) > 0
        and all(is_map(member) and compiles_kernels(member) for member in maps)
        and not has_global_hooks()
    )


def _are_defaults(plain: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the arguments after the input, such as the hosts' `profile`, are defaults."""
    names = plain.__code__.co_varnames[2 : plain.__code__.co_argcount]
    defaults = dict(zip(reversed(names), reversed(plain.__defaults__ or ()), strict=False))
    given = dict(zip(names, args, strict=False)) | kwargs
    return len(given) == len(args) + len(kwargs) and all(
        name in defaults and value is defaults[name] for name, value in given.items()
    )


wrap(Sequential, "forward")
