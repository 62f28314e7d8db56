"""Puts our loss in place of a host's `ComputeLoss`, for scripts that we do not edit.

A host is a YOLO repository, such as YOLOv5 or a fork of it.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from agrikern.detect.loss_state import ORIGINAL
from agrikern.detect.loss_substitute import Substitute
from agrikern.runtime.backend import current_backend, is_tracing


def _may_hold_a_loss(module_name: str) -> bool:
    """The hosts' is utils.loss, and forks add the likes of utils.loss_tal."""
    is_library = module_name.partition(".")[0] in ("agrikern", "torch")
    return not is_library and "loss" in module_name.rpartition(".")[2].lower()


class _ImportHook:
    """Hands each module that may hold a loss to `on_import`, once its code has run."""

    def __init__(self, on_import: Callable[[ModuleType], None]) -> None:
        self.on_import = on_import

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if _may_hold_a_loss(name) else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        on_import = self.on_import

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                on_import(module)

        spec.loader = Loader(name, spec.loader.path)
        return spec


def _wrapped(call: FunctionType, report: Callable[[str], None]) -> Callable[..., Any]:
    """Nothing is stored on an instance, so it is copied and pickled as before."""
    substitutes: dict[int, Substitute] = {}

    @functools.wraps(call)
    def wrapper(self: object, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing() or current_backend() == "reference":
            return call(self, *args, **kwargs)
        if id(self) not in substitutes:
            substitutes[id(self)] = Substitute(call, report)
            weakref.finalize(self, substitutes.pop, id(self))
        return substitutes[id(self)](self, *args, **kwargs)

    setattr(wrapper, ORIGINAL, call)
    return wrapper


@contextmanager
def replacing_host_loss(report: Callable[[str], None]) -> Iterator[None]:
    """Within a `with` block, a host's `ComputeLoss` runs ours wherever the two are shown equal.

    `report` gets one line for each outcome: that a loss was replaced, or why it was not.
    """
    report_once = functools.cache(report)
    with ExitStack() as undo:

        def wrap_losses(module: ModuleType) -> None:
            for cls in list(vars(module).values()):
                if not (isinstance(cls, type) and cls.__name__.startswith("ComputeLoss")):
                    continue
                call = vars(cls).get("__call__")
                is_own = cls.__module__ == module.__name__ and hasattr(cls, "__weakref__")
                if is_own and isinstance(call, FunctionType) and not hasattr(call, ORIGINAL):
                    cls.__call__ = _wrapped(call, report_once)  # type: ignore[method-assign]
                    undo.callback(setattr, cls, "__call__", call)

        for name, module in list(sys.modules.items()):
            if _may_hold_a_loss(name) and isinstance(module, ModuleType):
                wrap_losses(module)
        hook = _ImportHook(wrap_losses)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), hook)
        undo.callback(sys.meta_path.remove, hook)
        yield
