"""Rebuilds a detector from a checkpoint that holds whole modules, as the hosts save them."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.utils import _pair

from agrikern import layers
from agrikern.models import pickles, storage
from agrikern.models.detector import Detector
from agrikern.models.grammar import ACTIVATIONS, ModelError

# Settings that no weight's shape reveals.
GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "groups", "scale_factor", "mode")


def load(path: str | PathLike[str]) -> Detector:
    """Reads a checkpoint of ours, of YOLOv5's or of YOLOv7's: fp32, in eval mode.

    No code of the host is needed, and none in the file is run.
    """
    path = Path(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # its JSON header follows a length of 8 bytes
    if is_safetensors or path.suffix == ".safetensors":
        return storage.read(path).model
    content = pickles.read(path)
    saved: Any = (
        (content.get("ema") or content.get("model")) if isinstance(content, dict) else content
    )
    if not pickles.is_module(saved) or not isinstance(vars(saved).get("yaml"), dict):
        raise ModelError(
            f"{path}: holds no detector with its YAML. For a bare state dict, use "
            "agrikern.models.create(...).load_state_dict"
        )
    if "anchors" not in saved.yaml:
        raise ModelError(
            f"{path}: has no anchors, so it is not a YOLOv5 or YOLOv7. Load it with its own "
            "library, then use agrikern.accelerate and agrikern.testing.assert_parity"
        )
    with torch.random.fork_rng(devices=[]):
        model = Detector(saved.yaml, origin=str(path))
    modules, state = dict(pickles.named_modules(saved)), pickles.state_dict(saved)
    _match_folding(model, modules, state)
    _match_settings(model, modules, path)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ModelError(f"{path}: {' '.join(str(error).split())[:300]}") from None
    names = vars(saved).get("names")
    if isinstance(names, list | dict):
        model.names = dict(enumerate(names)) if isinstance(names, list) else names
    return model.eval()


def _match_folding(model: Detector, saved: dict[str, Any], state: dict[str, Any]) -> None:
    """Folds the blocks that were saved folded."""
    for name, block in list(model.named_modules()):
        if isinstance(block, layers.Conv):
            folded = f"{name}.bn.weight" not in state
        elif isinstance(block, layers.RepConv):
            folded = f"{name}.rbr_reparam.weight" in state
        elif isinstance(block, layers.IDetect):
            # YOLOv7 folds the implicit layers, keeps them, and switches the instance's forward.
            folded = f"{name}.ia." not in saved or "forward" in vars(saved[f"{name}."])
        else:
            continue
        if folded:
            block.fuse()
            for key in [key for key in state if key.startswith((f"{name}.ia.", f"{name}.im."))]:
                del state[key]


def _match_settings(model: Detector, saved: dict[str, Any], path: Path) -> None:
    """Forks edit their blocks as well as their YAML, so the saved modules have the last word."""
    for name, block in list(model.named_modules()):
        if (other := saved.get(f"{name}.")) is None:
            continue
        kind, settings = type(other).__name__, vars(other)
        if type(block) in ACTIVATIONS.values() and name.endswith(".act"):
            if kind not in ACTIVATIONS:
                raise ModelError(f"{path}: {name} is a {kind}; known are {', '.join(ACTIVATIONS)}")
            activation = ACTIVATIONS[kind]()
            for key in (
                vars(activation).keys()
                & settings.keys()
                & {"negative_slope", "alpha", "approximate"}
            ):
                setattr(activation, key, settings[key])
            model.set_submodule(name, activation)
        elif isinstance(block, nn.BatchNorm2d):
            block.eps, block.momentum = settings["eps"], settings["momentum"]
        elif isinstance(block, nn.Conv2d | nn.MaxPool2d | nn.Upsample):
            for key in vars(block).keys() & settings.keys() & set(GEOMETRY):
                if _pair(settings[key]) != _pair(vars(block)[key]):
                    raise ModelError(
                        f"{path}: {name} has {key} {settings[key]}, "
                        f"but its YAML gives {vars(block)[key]}"
                    )
