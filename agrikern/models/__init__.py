"""Detectors from YAML or from checkpoints, and the steps before and after them."""

from agrikern.models.catalog import NAMES, create
from agrikern.models.checkpoint import load
from agrikern.models.detector import Detector
from agrikern.models.grammar import ModelError
from agrikern.models.letterboxing import letterbox
from agrikern.models.nms import non_max_suppression
from agrikern.models.registry import register
from agrikern.models.ultralytics_rows import register_with_ultralytics

__all__ = [
    "NAMES",
    "Detector",
    "ModelError",
    "create",
    "letterbox",
    "load",
    "non_max_suppression",
    "register",
    "register_with_ultralytics",
]
