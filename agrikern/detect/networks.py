"""What a Predictor runs: a frozen detector, or an exported file in ONNX Runtime."""

import json
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from agrikern.detect.cost import Cost, cost_of
from agrikern.detect.extras import need_extra
from agrikern.models import Detector, ModelError, load
from agrikern.models.letterboxing import as_input
from agrikern.runtime.copies import deep_copy
from agrikern.swap import freeze

ONNX_INPUT = "images"
ONNX_OUTPUT = "rows"

Source = Detector | str | PathLike[str]  # a model, a checkpoint or an exported file


class Outputs(NamedTuple):
    rows: Tensor  # [B, rows, 5 + classes], on the CPU
    logits: list[Tensor]  # an exported file has none


class Network(Protocol):
    names: dict[int, str]
    stride: int
    image_size: int
    device: torch.device

    def __call__(self, images: Tensor) -> Outputs:
        """Of uint8 RGB [B, H, W, 3] on the CPU, with sides that are multiples of the stride."""

    def cost(self, image_size: int) -> Cost: ...


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    cards = [str(i) for i in range(torch.cuda.device_count())]
    if name != "cpu" and not (kind == "cuda" and (index or "0") in cards):
        choices = ", ".join(["auto", "cpu", *(f"cuda:{i}" for i in cards)])
        raise ValueError(f"device must be one of {choices} here, got {name!r}")
    return torch.device(name)


def open_network(source: Source, device: str, half: bool) -> Network:
    """With the device "auto", a model that is passed as such runs where it is."""
    if isinstance(source, Detector):
        if device != "auto":
            source = deep_copy(source).to(pick_device(device))
        return FrozenNetwork(source, half=half)
    if not isinstance(source, str | PathLike):
        raise TypeError(f"checkpoint must be a path or a Detector, got {type(source).__name__}")
    if Path(source).suffix.lower() != ".onnx":
        return FrozenNetwork(load(source).to(pick_device(device)), half=half)
    if half:
        raise ValueError(f"{source}: an ONNX file runs in its own precision; leave out half")
    return OnnxNetwork(Path(source), device=device)


def check_takes_photos(model: Detector) -> None:
    if model.in_channels != 3:
        raise ValueError(f"photos have 3 channels, but the model takes {model.in_channels}")


class FrozenNetwork:
    def __init__(self, model: Detector, half: bool) -> None:
        check_takes_photos(model)
        self.names = dict(model.names)
        self.stride = int(model.stride.max())
        self.image_size = model.image_size
        self.device = model.stride.device
        self._dtype = torch.get_autocast_dtype(self.device.type) if half else torch.float32
        self._model = model
        self._frozen = freeze(model, self._dtype)

    def __call__(self, images: Tensor) -> Outputs:
        rows, logits = self._frozen(as_input(images, self.device, self._dtype))
        return Outputs(rows=rows.cpu(), logits=logits)

    def cost(self, image_size: int) -> Cost:
        return cost_of(self._model, image_size)


def onnx_metadata(model: Detector, image_size: int) -> dict[str, str]:
    """What `OnnxNetwork` reads back. Every value is JSON."""
    cost = cost_of(model, image_size)
    entries = {
        "names": list(map(str, model.names.values())),
        "image_size": image_size,
        "stride": int(model.stride.max()),
        "parameters": cost.parameters,
        "gflops": cost.gflops,
    }
    return {key: json.dumps(value) for key, value in entries.items()}


class OnnxNetwork:
    def __init__(self, path: Path, device: str) -> None:
        need_extra("export", "onnxruntime")
        import onnxruntime

        has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        self.device = pick_device("cpu" if device == "auto" and not has_cuda else device)
        providers: list[object] = ["CPUExecutionProvider"]
        if self.device.type == "cuda":
            if not has_cuda:
                raise ValueError(f"{path}: to run on {device}, ONNX needs onnxruntime-gpu")
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": self.device.index or 0}))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Between two calls the cores belong to PyTorch's threads, which resize and suppress.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._path = path
        self._size_mib = path.stat().st_size / 2**20
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers)
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise self._failure("cannot load it", error) from None
        metadata = self._session.get_modelmeta().custom_metadata_map
        try:
            self.names = dict(enumerate(map(str, json.loads(metadata["names"]))))
            self.stride = int(metadata["stride"])
            self.image_size = int(metadata["image_size"])
            self._parameters = int(metadata["parameters"])
            self._gflops = float(metadata["gflops"])
        except (KeyError, ValueError, TypeError):
            raise ModelError(
                f"{path}: lacks the metadata that `agrikern export` writes. Export the checkpoint "
                "with that, and keep metadata_props through any later conversion"
            ) from None

    def _failure(self, what: str, error: Exception) -> ModelError:
        reason = " ".join(str(error).split())[:300]
        return ModelError(f"{self._path}: ONNX Runtime {what}: {reason}")

    def __call__(self, images: Tensor) -> Outputs:
        inputs = {ONNX_INPUT: as_input(images, torch.device("cpu")).contiguous().numpy()}
        try:
            (rows,) = self._session.run([ONNX_OUTPUT], inputs)
        except Exception as error:
            raise self._failure("cannot run it", error) from None
        return Outputs(rows=torch.from_numpy(rows), logits=[])

    def cost(self, image_size: int) -> Cost:
        return Cost(
            parameters=self._parameters,
            gflops=self._gflops * (image_size / self.image_size) ** 2,
            size_mib=self._size_mib,
        )
