"""Detection losses, which need only PyTorch, and with the `detect` extra data, metrics and training."""

from agrikern.detect.losses import ComputeLoss, ComputeLossOTA, FocalLoss

__all__ = ["ComputeLoss", "ComputeLossOTA", "FocalLoss"]
