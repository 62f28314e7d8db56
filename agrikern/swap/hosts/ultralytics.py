"""ultralytics' `YOLO` object holds the network, and rebuilds or copies it for each job."""

from collections.abc import Callable
from typing import Any

from torch import nn

TRAINING_STARTS = "on_pretrain_routine_end"


def is_facade(model: nn.Module) -> bool:
    return {"callbacks", "predictor", "trainer"} <= vars(model).keys()


def set_training_callback(facade: Any, callback: Callable[[Any], None], wanted: bool) -> None:
    """The trainer builds its own model. Its DDP workers get the callback too, by its name."""
    others = [other for other in facade.callbacks[TRAINING_STARTS] if other is not callback]
    facade.callbacks[TRAINING_STARTS] = [*others, callback] if wanted else others
    facade.predictor = None  # it holds a copy of the network as it was
