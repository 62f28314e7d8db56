"""The private functions of PyTorch that we call, each with what stands in if a release drops it.

Where the answer cannot be had, the stand-in gives the one that leaves the work to PyTorch.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

Function = TypeVar("Function", bound=Callable[..., Any])

_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_are_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)
_set_excluded: Any = getattr(torch._C, "_SetExcludeDispatchKeyGuard", None)
_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")

can_run_above_autograd = _set_excluded is not None

# A quick way to skip the questions about one device, which give the right answer alone.
may_autocast: Callable[[], bool] = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)
# True for the gradients of `is_grads_batched=True`. A kernel raises for one that it is given.
is_batched: Callable[[Tensor], bool] = getattr(
    torch._C._functorch, "is_legacy_batchedtensor", lambda _: False
)


def is_transforming() -> bool:
    """Under a dispatch mode, `torch.func` or forward-mode AD."""
    return (
        _dispatch_modes() > 0
        or _are_transforms_active()
        or getattr(forward_ad, "_current_level", 0) >= 0
    )


def constant_while_compiling(function: Function) -> Function:
    """Dynamo calls it, and keeps the answer without a guard.

    This is `torch.compiler.assume_constant_result`, which takes seconds to import Dynamo.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def above_autograd() -> Iterator[None]:
    """Lets autograd record in a custom op's kernel, where the dispatcher has switched it off."""
    with ExitStack() as stack:
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(_set_excluded(getattr(torch._C.DispatchKey, key), False))
        yield


def base_of(x: Tensor) -> Tensor | None:
    """The tensor that x is a view of."""
    return getattr(x, "_base", None)


def has_saved_tensor_hooks() -> bool:
    """Under activation checkpointing or offloading, which must see every saved tensor."""
    return bool(_top_hooks(False))


def global_hook_ids() -> set[int]:
    """Of the hooks that run for every module."""
    return {
        *torch_module._global_forward_pre_hooks,
        *torch_module._global_forward_hooks,
        *torch_module._global_backward_pre_hooks,
        *torch_module._global_backward_hooks,
    }


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python part, which only serves `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def without_batch(batched: Tensor) -> Tensor:
    """The batch as a first dimension."""
    return torch._remove_batch_dim(batched, 1, 0, 0)


def as_batch(stacked: Tensor) -> Tensor:
    return torch._add_batch_dim(stacked, 0, 1)
