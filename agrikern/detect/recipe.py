"""YOLOv5's recipe: the settings of a run, its optimiser and schedule, and the weight average."""

import copy
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.detect.losses import BoxLoss, ComputeLoss, ComputeLossOTA
from agrikern.layers import IDetect
from agrikern.models import Detector
from agrikern.parity.case import NORMS

NOMINAL_BATCH = 64
MOMENTUM = 0.937
WARM_MOMENTUM = 0.8
WARM_BIAS_RATE = 0.1
WEIGHT_DECAY = 5e-4
FINAL_RATE = 0.01
MAX_GRADIENT = 10.0
WARM_EPOCHS = 3
MIN_WARM_BATCHES = 100
SCHEDULES = ("linear", "cosine")


@dataclass(frozen=True)
class Settings:
    """What decides a run's result. A checkpoint holds them, and a resumed run keeps them."""

    model: str
    data: str
    weights: str | None = None
    epochs: int = 100
    image_size: int = 640
    batch_size: int = 16  # over all ranks
    learning_rate: float = 0.01
    schedule: str = "linear"
    box_loss: str | BoxLoss | None = None
    focal_gamma: float = 0.0
    amp: bool | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("image_size", 1), ("batch_size", 1), ("seed", 0)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ValueError(f"{name} must be an integer from {least} on, got {value!r}")
        for name in ("learning_rate", "focal_gamma"):
            if not isinstance(value := getattr(self, name), int | float) or not value >= 0:
                raise ValueError(f"{name} must be a number from 0 on, got {value!r}")
        if self.schedule not in SCHEDULES:
            raise ValueError(f"schedule must be {' or '.join(SCHEDULES)}, got {self.schedule!r}")


def as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as files hold them. Of a function, that is its name."""

    def name_of(function: Any) -> str:
        return f"{getattr(function, '__name__', type(function).__name__)}()"

    return json.loads(json.dumps(settings, default=name_of))


def make_loss(model: Any, settings: Settings) -> ComputeLoss:
    """A model with YOLOv7's head gets YOLOv7's loss and gains."""
    is_v7 = isinstance(model.model[-1], IDetect)
    levels = 3 / len(model.stride)
    loss = (ComputeLossOTA if is_v7 else ComputeLoss)(model, box_loss=settings.box_loss)
    loss.hyp |= {
        "box": 0.05 * levels,
        "obj": (0.7 if is_v7 else 1.0) * (settings.image_size / 640) ** 2 * levels,
        "cls": (0.3 if is_v7 else 0.5) * model.nc / 80 * levels,
        "fl_gamma": settings.focal_gamma,
    }
    return loss


class Schedule:
    """Nesterov SGD over every trainable parameter, with its rates at each batch of a run."""

    def __init__(self, model: nn.Module, settings: Settings, batches_per_epoch: int) -> None:
        self.settings = settings
        self.batches = batches_per_epoch
        groups: dict[str, list[Tensor]] = {"bias": [], "decayed": [], "other": []}
        for owner in model.modules():
            for name, parameter in owner.named_parameters(recurse=False):
                # Decay would pull a BiFPN weight, a γ or a layer scale to zero.
                is_plain = parameter.ndim < 2 or isinstance(owner, NORMS) or name == "implicit"
                if parameter.requires_grad:
                    groups["bias" if name == "bias" else "other" if is_plain else "decayed"].append(
                        parameter
                    )
        decay = WEIGHT_DECAY * settings.batch_size * self._accumulation(1.0) / NOMINAL_BATCH
        listed = [
            {"params": p, "name": name, "weight_decay": decay * (name == "decayed")}
            for name, p in groups.items()
        ]
        self.optimizer = torch.optim.SGD(
            listed, settings.learning_rate, MOMENTUM, nesterov=True, foreach=True
        )

    def _accumulation(self, warmth: float) -> int:
        return max(round(1 + warmth * (NOMINAL_BATCH / self.settings.batch_size - 1)), 1)

    @property
    def current_rate(self) -> float:
        """Of the weights, at the last batch. Biases have another during the warm-up."""
        return next(g["lr"] for g in self.optimizer.param_groups if g["name"] == "decayed")

    def _scheduled_rate(self, epoch: int) -> float:
        done = epoch / self.settings.epochs
        done = (1 - math.cos(math.pi * done)) / 2 if self.settings.schedule == "cosine" else done
        return self.settings.learning_rate * (1 - done * (1 - FINAL_RATE))

    def advance(self, epoch: int, batch: int) -> int:
        """Sets the rates for this batch. Returns how many batches make a step by now."""
        warmth = min(
            (epoch * self.batches + batch) / max(WARM_EPOCHS * self.batches, MIN_WARM_BATCHES), 1
        )
        for group in self.optimizer.param_groups:
            start = WARM_BIAS_RATE if group["name"] == "bias" else 0.0
            group["lr"] = start + warmth * (self._scheduled_rate(epoch) - start)
            group["momentum"] = WARM_MOMENTUM + warmth * (MOMENTUM - WARM_MOMENTUM)
        return self._accumulation(warmth)


class ModelEMA:
    """An exponential moving average of all floating-point state. It is what is scored and saved."""

    def __init__(self, model: Detector) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.updates = 0

    @torch.no_grad()
    def update(self, model: Detector) -> None:
        self.updates += 1
        decay = 0.9999 * (1 - math.exp(-self.updates / 2000))
        mine, theirs = (
            [x for x in m.state_dict().values() if x.is_floating_point()]
            for m in (self.model, model)
        )
        torch._foreach_lerp_(mine, theirs, 1 - decay)
