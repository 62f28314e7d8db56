"""Our own checkpoints: safetensors, with the model's YAML and class names in the header."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from agrikern.models.detector import Detector
from agrikern.models.grammar import ModelError

VERSION = 1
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
        "version": VERSION,
        "yaml": model.yaml,
        "names": list(model.names.values()),
        "image_size": model.image_size,
        "training": stored.training,
    }
    tensors = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    write_atomically(
        path, safetensors.torch.save(tensors, {"agrikern": json.dumps(header, default=str)})
    )


def read(path: Path) -> Stored:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["agrikern"])
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        if header["version"] != VERSION:
            raise ModelError(
                f"{path}: has format version {header['version']!r}, and this agrikern reads "
                f"{VERSION}. Upgrade agrikern"
            )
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
