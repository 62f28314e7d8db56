"""The `--import` option: a user's module that registers blocks."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

OPTION = "--import"


def split_imports(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The values of the leading options, and the rest."""
    match arguments:
        case ["--import", module, *rest]:
            pass
        case [option, *rest] if option.startswith(f"{OPTION}="):
            module = option.partition("=")[2]
        case _:
            return [], list(arguments)
    modules, rest = split_imports(rest)
    return [module, *modules], rest


def import_modules(modules: Sequence[str]) -> None:
    """Each is a module's name, which may lie in the working directory, or the path of a .py."""
    for module in modules:
        is_path = module.endswith(".py")
        name = Path(module).stem if is_path else module
        folder = str(Path(module).resolve().parent) if is_path else os.getcwd()
        missing = ValueError(f"{OPTION} must name a module or a .py file, and found no {module!r}")
        if not all(name.split(".")) or (is_path and not Path(module).is_file()):
            raise missing
        if folder not in sys.path:
            sys.path.append(folder)  # last, so that the user's other files hide no library
        try:
            file = getattr(importlib.import_module(name), "__file__", None)
        except ModuleNotFoundError as error:
            if f"{name}.".startswith(f"{error.name}."):
                raise missing from None
            raise
        if is_path and not (file and Path(file).samefile(module)):
            raise ValueError(f"{module} has the name of another module, {name}; rename it")
