"""Attaches a fused forward to a class's method. Our layers and users' blocks share this."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from agrikern.layers.fusion.flow import Feature, Refusal, Step, is_map, is_observed
from agrikern.layers.fusion.reuse import current_step
from agrikern.runtime.backend import current_backend, is_plain, is_tracing
from agrikern.runtime.maps import is_channels_last

# On an instance: True where fusing is wanted, or the Step that `freeze` pinned.
FLAG = "_agrikern"

Binder = Callable[[Any], Step]  # describes a block as it is now, or raises Refusal
Method = TypeVar("Method", bound=Callable[..., Any])

# Lets `explain` watch each block's step, which a hook could not do without unfusing it.
step_filter: ContextVar[Callable[[nn.Module, Step], Step] | None] = ContextVar(
    "steps", default=None
)
own_hooks: set[int] = set()  # ids of global hooks that do not need to see every module


class Layer(nn.Module):
    """A module of ours, which is born accelerated."""

    _agrikern: bool | Step = True


def fused(binder: Binder) -> Callable[[Method], Method]:
    """Makes a plain forward method run `binder`'s step instead, wherever that is the same."""

    def decorate(plain: Method) -> Method:
        @functools.wraps(plain)
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and args and _may_fuse(self, args[0]):
                step = _bind(self, binder) if _are_defaults(plain, args[1:], kwargs) else None
                if step is not None:
                    return run(step, self, args[0], lambda: plain(self, *args, **kwargs))
            return plain(self, *args, **kwargs)

        forward.__dict__.update(binder=binder, plain=plain, wrapper=forward)
        return cast(Method, forward)

    return decorate


def run(step: Step, block: nn.Module, x: Any, otherwise: Callable[[], Any]) -> Any:
    """Enters a fused forward from plain code, and leaves it in the layout that PyTorch would."""
    maps = x if isinstance(x, list | tuple) else (x,)
    layout = all(map(is_channels_last, maps)) or _has_channels_last_weights(block)
    feature = Feature(layout, x)
    return step(feature).plain() if step.pays_alone and step.accepts(feature) else otherwise()


def binder_of(method: Any) -> Binder | None:
    """Not for a user's decorator around our wrapper, though `functools.wraps` copies the fields."""
    function = getattr(method, "__func__", method)
    return (
        getattr(function, "binder", None)
        if getattr(function, "wrapper", None) is function
        else None
    )


def step_of(block: nn.Module) -> Step | None:
    """The step that stands for calling a child, if it has one and nothing watches the call."""
    if not getattr(type(block), FLAG, None) and FLAG not in block.__dict__:
        return None
    forward = block.forward
    binder = binder_of(forward)
    if binder is None or getattr(forward, "__self__", None) is not block or is_observed(block):
        return None
    return _bind(block, binder)


def can_fuse(x: Any) -> bool:
    """Whether kernels may run on this argument, here and now."""
    if is_tracing() or current_backend() == "reference":
        return False
    if (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks.keys() - own_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return False
    maps = x if type(x) in (list, tuple) else (x,)
    return bool(maps) and all(is_plain(m) and is_map(m) for m in maps)


def _may_fuse(block: nn.Module, x: Any) -> bool:
    return bool(getattr(block, FLAG)) and can_fuse(x)


def _bind(block: nn.Module, binder: Binder) -> Step | None:
    if not (flag := getattr(block, FLAG)):
        return None
    try:
        step = flag if isinstance(flag, Step) else current_step(block, binder)
    except Refusal:
        return None
    replace = step_filter.get()
    return replace(block, step) if replace else step


def _are_defaults(plain: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the arguments after the input, such as the hosts' `profile`, are defaults."""
    if not args and not kwargs:
        return True
    names = plain.__code__.co_varnames[2 : plain.__code__.co_argcount]
    defaults = dict(zip(reversed(names), reversed(plain.__defaults__ or ()), strict=False))
    given = dict(zip(names, args, strict=False)) | kwargs
    return len(given) == len(args) + len(kwargs) and all(
        name in defaults and value is defaults[name] for name, value in given.items()
    )


def _has_channels_last_weights(block: nn.Module) -> bool:
    """Looks at the first conv weight, since `to(memory_format=...)` converts them all."""
    return next((is_channels_last(p) for p in block.parameters() if p.ndim == 4), False)
