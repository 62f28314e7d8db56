"""Detection losses, and with the `detect` extra the data, metrics and training."""

from agrikern.detect.losses import ComputeLoss, ComputeLossOTA, FocalLoss

__all__ = ["ComputeLoss", "ComputeLossOTA", "FocalLoss"]
