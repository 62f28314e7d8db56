"""Fused CPU and GPU kernels for the blocks of agricultural YOLO detectors."""

from agrikern import detect, layers, models, ops, testing
from agrikern.models import load
from agrikern.program.replay import use_replay
from agrikern.runtime.backend import use_backend
from agrikern.swap import accelerate, explain, freeze, restore

__all__ = [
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
    "use_backend",
    "use_replay",
]
