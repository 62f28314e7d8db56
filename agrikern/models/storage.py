"""Our own checkpoints: safetensors, with the model's YAML and class names in the header."""

import json
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from agrikern.models.detector import Detector
from agrikern.models.grammar import ModelError

VERSION = 2  # version 1 has no `overrides` in its YAML
TRAINING = "training/"  # the prefix of the tensors that only resuming needs


class Stored(NamedTuple):
    model: Detector
    training: Any  # the trainer's own JSON, or None
    tensors: dict[str, Tensor]  # and its tensors


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a crash, finds the old file or the new one, whole."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write(path: Path, stored: Stored) -> None:
    model = stored.model
    tensors = model.state_dict() | {TRAINING + name: x for name, x in stored.tensors.items()}
    header = {
        # The oldest version that holds the model, so that older releases open what they can.
        "version": VERSION if model.yaml.get("overrides") else 1,
        "saved_at": time.time(),
        "yaml": model.yaml,
        "names": list(model.names.values()),
        "image_size": model.image_size,
        "training": stored.training,
    }
    tensors = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    write_atomically(
        path, safetensors.torch.save(tensors, {"agrikern": json.dumps(header, default=str)})
    )


def saved_at(path: Path) -> float:
    """In seconds since 1970. A copy changes the file's own time, so the header's comes first."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return float(json.loads(file.metadata()["agrikern"])["saved_at"])
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError):
        return path.stat().st_mtime


def _mark_spatial_gates(config: Any, names: Iterable[str]) -> None:
    """Version 1 files may have a NAM's spatial gate where its row has a number and not `true`."""
    rows = config["backbone"] + config["head"]
    for name in names:
        if match := re.fullmatch(r"model\.(\d+)\.(\d+\.)?spatial_bn\.weight", name):
            rows[int(match[1])][3][1] = True


def read(path: Path) -> Stored:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["agrikern"])
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        if header["version"] not in (1, VERSION):
            raise ModelError(
                f"{path}: has format version {header['version']!r}, and this agrikern reads "
                f"up to {VERSION}. Upgrade agrikern"
            )
        _mark_spatial_gates(header["yaml"], tensors)
        with torch.random.fork_rng(devices=[]):
            model = Detector(header["yaml"], origin=str(path))
        model.load_state_dict(
            {name: x for name, x in tensors.items() if not name.startswith(TRAINING)}
        )
        model.names = dict(zip(range(model.nc), map(str, header["names"]), strict=True))
        model.image_size = int(header["image_size"])
        extra = {
            name.removeprefix(TRAINING): x
            for name, x in tensors.items()
            if name.startswith(TRAINING)
        }
        return Stored(model.eval(), header["training"], extra)
    except ModelError:
        raise
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise ModelError(f"{path}: not a whole checkpoint of agrikern's ({reason})") from None
