"""Detection losses and prediction, and with their extras training, validation and export."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agrikern.detect.export import export_onnx
from agrikern.detect.extras import need_extra
from agrikern.detect.losses import ComputeLoss, ComputeLossOTA, FocalLoss
from agrikern.detect.predictor import Detections, Predictor

if TYPE_CHECKING:
    from agrikern.detect.training import train as train
    from agrikern.detect.validation import validate as validate

__all__ = ["ComputeLoss", "ComputeLossOTA", "Detections", "FocalLoss", "Predictor", "export_onnx"]

_NEEDING_EXTRA = {"train": "training", "validate": "validation"}


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_EXTRA:
        raise AttributeError(f"module 'agrikern.detect' has no attribute {name!r}")
    need_extra("detect")
    return getattr(import_module(f"agrikern.detect.{_NEEDING_EXTRA[name]}"), name)
