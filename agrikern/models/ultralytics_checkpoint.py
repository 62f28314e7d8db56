"""Opens ultralytics' checkpoints with its installed classes, for `verify` and `bench`.

The file is read as inert records, whose states then go into modules that no constructor has run
on. Only ultralytics itself is imported, whatever the file names.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from torch import nn

from agrikern.models import pickles
from agrikern.models.checkpoint import is_ours, saved_model
from agrikern.models.grammar import ModelError


def read(path: Path) -> Any | None:
    """The network, in fp32 and eval mode. None if the checkpoint is not ultralytics'."""
    saved = None if is_ours(path) else saved_model(path)
    if not type(saved).__module__.startswith("ultralytics."):
        return None
    if not importlib.util.find_spec("ultralytics"):
        raise ModelError(
            f"{path}: is ultralytics' checkpoint, so it needs: pip install ultralytics"
        )
    importlib.import_module("ultralytics.nn.tasks")
    try:
        return revived(saved, done={}).float().eval()
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def revived(saved: Any, done: dict[int, nn.Module]) -> nn.Module:
    """The module that a record stands for. `done` keeps shared modules shared."""
    if id(saved) in done:
        return done[id(saved)]
    home = type(saved).__module__
    name = type(saved).__name__
    cls = vars(sys.modules[home]).get(name) if home in sys.modules else None
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ModelError(
            f"holds a {home}.{name}, which is no block that has been imported. Install the "
            "ultralytics that saved it, or name the block's module in --import"
        )
    module = done[id(saved)] = object.__new__(cls)
    # What is left as a record is the trainer's, such as its loss, or a method that `fuse()` chose.
    state = {key: x for key, x in vars(saved).items() if not isinstance(x, pickles.Record)}
    state["_modules"] = {
        key: None if child is None else revived(child, done)
        for key, child in state["_modules"].items()
    }
    module.__setstate__(state)
    if "forward" in vars(saved):
        if not hasattr(cls, "forward_fuse"):
            raise ModelError(f"holds a {name} whose forward was replaced")
        vars(module)["forward"] = module.forward_fuse
    return module
