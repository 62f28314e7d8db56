"""Fused CPU and GPU kernels for the blocks of agricultural YOLO detectors.

Names are imported at first use. PyTorch reads variables such as OMP_NUM_THREADS when it is
imported, so `agrikern run` must be able to start a script before that.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agrikern import detect, layers, models, ops, testing, timing
    from agrikern.detect.predictor import Predictor
    from agrikern.models import load
    from agrikern.program.replay import use_replay
    from agrikern.runtime.backend import use_backend
    from agrikern.swap import accelerate, explain, freeze, restore

__all__ = [
    "Predictor",
    "accelerate",
    "detect",
    "explain",
    "freeze",
    "layers",
    "load",
    "models",
    "ops",
    "restore",
    "testing",
    "timing",
    "use_backend",
    "use_replay",
]

_PACKAGES = ("detect", "layers", "models", "ops", "parity", "runtime", "swap", "testing", "timing")
_FUNCTIONS = {
    "Predictor": "detect.predictor",
    "accelerate": "swap",
    "explain": "swap",
    "freeze": "swap",
    "load": "models",
    "restore": "swap",
    "use_backend": "runtime.backend",
    "use_replay": "program.replay",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"agrikern.{name}")
    if name in _FUNCTIONS:
        globals()[name] = getattr(import_module(f"agrikern.{_FUNCTIONS[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module 'agrikern' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
