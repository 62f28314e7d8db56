"""The private functions of PyTorch that we call, each with what stands in if a release drops it.

Where the answer cannot be had, the stand-in gives the one that leaves the work to PyTorch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_are_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)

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
