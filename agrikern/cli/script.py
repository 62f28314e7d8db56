"""Runs a script as `python` does, with its models accelerated. The script imports PyTorch first."""

import atexit
import builtins
import os
import pkgutil
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from agrikern.cli.import_hook import after_torch_import
from agrikern.cli.imports import import_modules
from agrikern.cli.workers import reach_ultralytics_workers

NO_TRACE = "--no-trace"


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") in ("0", "-1"):
        print(f"agrikern: {text}", file=sys.stderr, flush=True)


class _Accelerator(ExitStack):
    """Accelerates each model from `start` until `close`, and describes the first."""

    has_reported = False

    def start(self) -> None:
        from agrikern.detect.host_loss import replacing_host_loss
        from agrikern.swap.watch import accelerating

        self.enter_context(accelerating(self._report))
        self.enter_context(replacing_host_loss(_say))

    def _report(self, model: Any) -> None:
        from torch import nn

        from agrikern.swap import explain

        if not self.has_reported and (explanation := explain(model)).accelerated:
            self.has_reported = True
            reasons = {explanation.classes[name]: why for name, why in explanation.skipped.items()}
            left = (f"\n  {cls}: {why}" for cls, why in reasons.items() if not hasattr(nn, cls))
            _say(explanation.summary() + "".join(left))

    def say_if_idle(self) -> None:
        if not self.has_reported:
            _say("the script called no model of its own that could be accelerated")


def _is_python(path: str) -> bool:
    """Installers name the interpreter on the first line or, if its path is long, on the second."""
    with open(path, "rb") as file:
        head = b"".join(file.read(1024).splitlines()[:2])
    return head.startswith(b"#!") and b"python" in head


def find_script(name: str) -> str | None:
    """A file, or a command such as `yolo`. Behind a shim on PATH, it is this Python's own."""
    if os.path.isfile(name):
        return name
    commands = (shutil.which(name, path=path) for path in (None, sysconfig.get_path("scripts")))
    return next((command for command in commands if command and _is_python(command)), None)


def _load(path: str) -> tuple[ModuleType, CodeType, str]:
    """The empty `__main__` of a source file, a .pyc or a zip, its code, and its sys.path entry."""
    archive = pkgutil.get_importer(path)
    spec: Any = archive and archive.find_spec("__main__")
    if spec:
        return module_from_spec(spec), spec.loader.get_code("__main__"), path
    main: Any = ModuleType("__main__")
    main.__file__ = path
    main.__cached__ = None
    if path.endswith(".pyc"):
        main.__loader__ = SourcelessFileLoader("__main__", path)
        code = main.__loader__.get_code("__main__")
    else:
        main.__loader__ = SourceFileLoader("__main__", path)
        code = main.__loader__.source_to_code(Path(path).read_bytes(), path)
    return main, code, str(Path(path).resolve().parent)


def run_script(script: str, arguments: Sequence[str], imports: Sequence[str] = ()) -> None:
    """The script stays `__main__`, and accelerated, for its threads and its exit handlers."""
    main, code, folder = _load(os.path.join(os.getcwd(), script))
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = folder

    # YOLOv7's scripts trace by default, and a trace holds plain PyTorch ops.
    source = Path(script).read_bytes()
    if b"TracedModel" in source and NO_TRACE.encode() in source and NO_TRACE not in arguments:
        sys.argv.append(NO_TRACE)
        _say(f"passing {NO_TRACE}, since a traced model runs no fused kernel")

    accelerator = _Accelerator()
    atexit.register(accelerator.close)  # registered first, so it runs last
    after_torch_import(accelerator.start)
    reach_ultralytics_workers(imports)
    try:
        import_modules(imports)
    except ValueError as error:
        _say(str(error))
        sys.exit(2)
    exec(code, vars(main))
    atexit.register(accelerator.say_if_idle)  # by then the script's threads have ended
