"""Accelerates every model of a process at its first call, for scripts that we do not edit."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from agrikern.recognize.modules import FLAG, is_sealed
from agrikern.runtime.backend import is_tracing
from agrikern.swap.attach import accelerate
from agrikern.swap.region import own_hooks


def _is_being_built() -> bool:
    """The hosts run a model inside its constructor, before it has strides or its BN settings."""
    return any(
        frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)
        for frame, _ in walk_stack(sys._getframe())
    )


@contextmanager
def accelerating(report: Callable[[nn.Module], None]) -> Iterator[None]:
    """The outermost module is called first, so it is the one that is accelerated and reported."""
    seen = weakref.WeakSet[nn.Module]()

    def hook(module: nn.Module, _: Any) -> None:
        if is_tracing() or is_sealed(module) or not module._modules or module in seen:
            return
        # Ours are born accelerated, a replica has its original's flags, and False is a decision.
        is_settled = vars(module).get(FLAG) is False or vars(module).get("_is_replica")
        if is_settled or type(module).__module__.startswith("agrikern.") or _is_being_built():
            return
        seen.update(module.modules())
        report(accelerate(module))

    with register_module_forward_pre_hook(hook) as handle:
        own_hooks.add(handle.id)
        yield
