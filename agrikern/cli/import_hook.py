"""Calls a function as soon as a script has imported a module."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder(MetaPathFinder):
    def __init__(self, is_awaited: Callable[[str], bool], callback: Callable[[], None]) -> None:
        self.is_awaited = is_awaited
        self.callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self.is_awaited(name):
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and spec.loader:
            self._wrap(spec.loader)
        return spec

    def _wrap(self, loader: Any) -> None:
        """Finding is not importing: a script may only ask whether PyTorch is installed."""

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            is_first = self in sys.meta_path
            if is_first:
                sys.meta_path.remove(self)
            loader.exec_module(module)
            if is_first:
                self.callback()

        loader.exec_module = exec_module


def after_torch_import(callback: Callable[[], None]) -> None:
    # Where a module of ours is what imports PyTorch, the callback must wait for that module too,
    # or it would find it half initialised.
    _after("torch", lambda name: name == "torch" or name.startswith("agrikern."), callback)


def after_import(module: str, callback: Callable[[], None]) -> None:
    _after(module, module.__eq__, callback)


def _after(module: str, is_awaited: Callable[[str], bool], callback: Callable[[], None]) -> None:
    if module in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Finder(is_awaited, callback))
