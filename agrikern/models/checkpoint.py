"""Rebuilds a detector from a checkpoint that holds whole modules, as the hosts save them."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch

from agrikern import layers
from agrikern.models import pickles, storage
from agrikern.models.detector import Detector
from agrikern.models.grammar import ModelError
from agrikern.models.overrides import apply_overrides
from agrikern.models.saved_settings import find_overrides


def load(path: str | PathLike[str]) -> Detector:
    """Reads a checkpoint of ours, of YOLOv5's or of YOLOv7's: fp32, in eval mode.

    No code of the host is needed, and none in the file is run.
    """
    path = Path(path)
    if is_ours(path):
        return storage.read(path).model
    model, saved = _rebuild(path)
    try:
        overrides = find_overrides(model, saved)
        apply_overrides(model, overrides)
    except ValueError as error:
        raise ModelError(
            f"{path}: {error}. Load it with the code that saved it, then use agrikern.accelerate"
        ) from None
    if overrides:
        model.yaml["overrides"] = model.yaml.get("overrides", {}) | overrides
    return model.eval()


def load_weights(path: str | PathLike[str]) -> Detector:
    """A model to take tensors from, and not to run: a host's saved settings are not read."""
    path = Path(path)
    return storage.read(path).model if is_ours(path) else _rebuild(path)[0]


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # its JSON header follows a length of 8 bytes
    return is_safetensors or path.suffix == ".safetensors"


def saved_model(path: Path) -> Any:
    """Of a host's checkpoint, as records: its EMA, or else its model."""
    content = pickles.read(path)
    return (content.get("ema") or content.get("model")) if isinstance(content, dict) else content


def _rebuild(path: Path) -> tuple[Detector, dict[str, Any]]:
    """The model that the saved YAML gives, with the saved weights, and the saved modules."""
    saved = saved_model(path)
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
    modules = dict(pickles.named_modules(saved))
    state = pickles.state_dict(saved)
    _match_folding(model, modules, state)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ModelError(f"{path}: {' '.join(str(error).split())[:300]}") from None
    names = vars(saved).get("names")
    if isinstance(names, list | dict):
        model.names = dict(enumerate(names)) if isinstance(names, list) else names
    return model, modules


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
            stale = f"{name}.ia.", f"{name}.im."
            for entries in (state, saved):
                for key in [key for key in entries if key.startswith(stale)]:
                    del entries[key]
