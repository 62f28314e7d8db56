"""Every declared case, under the name that filters match, such as op/conv/stem-6x6."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

import torch

from agrikern.layers import cases as layer_cases
from agrikern.models import cases as model_cases
from agrikern.models import create, load, pickles, ultralytics_checkpoint
from agrikern.models.catalog import is_checkpoint, is_name, is_yaml
from agrikern.models.checkpoint import is_ours
from agrikern.ops.dispatch import OPS
from agrikern.parity.case import Case, Shape
from agrikern.runtime.backend import use_backend
from agrikern.swap import accelerate

IMAGE_SIZE = 640


def all_cases() -> list[Case]:
    groups = {f"op/{name}": op.cases for name, op in OPS.items()}
    groups |= {"layer": layer_cases.CASES, "model": model_cases.CASES}
    return [replace(c, name=f"{group}/{c.name}") for group, cases in groups.items() for c in cases]


def _checkpoint(path: Path) -> Any:
    network = ultralytics_checkpoint.read(path)
    return load(path) if network is None else accelerate(network.requires_grad_())


def _trained_size(path: Path, model: Any) -> int:
    """The hosts keep it among their training options, which a stripped checkpoint may lack."""
    content = None if is_ours(path) else pickles.read(path)
    for key in ("train_args", "opt") if isinstance(content, dict) else ():
        options = cast(dict[str, Any], content).get(key)
        size = options.get("imgsz") if isinstance(options, dict) else None
        if type(size) is int and size > 0:
            return size
    return getattr(model, "image_size", IMAGE_SIZE)


def _stride(model: Any) -> int:
    return max(int(model.stride.max()), 32)  # a classifier's is 1


def model_case(name: str, timed: bool) -> Case:
    """A model's name, or the path of a checkpoint or of a model YAML."""
    is_trained = is_checkpoint(name)
    model = _checkpoint(Path(name)) if is_trained else create(name)
    stride = _stride(model)
    channels = getattr(model, "in_channels", None) or model.yaml.get("channels", 3)
    shape = (2, channels, 3 * stride, 4 * stride)
    if timed:
        size = _trained_size(Path(name), model) if is_trained else IMAGE_SIZE
        side = -(-size // stride) * stride
        shape = (1, channels, side, side)
    label = f"{name}-{IMAGE_SIZE}" if timed and is_name(name) else name
    return Case(
        f"model/{label}", lambda: copy.deepcopy(model), [shape], timed, keeps_weights=is_trained
    )


def _matches(case: Case, text: str) -> bool:
    return fnmatchcase(f"{case.name}$", f"*{text}*")


def select(filters: Sequence[str] = (), timed: bool = False) -> list[Case]:
    """The small or the timed cases whose names contain any filter. Filters may hold *, ? and $.

    The path of a checkpoint or of a model YAML stands for that model, and so does a model's name
    that is in no case's, such as yolov5n or yolov5s+cbam.
    """
    cases = [case for case in all_cases() if case.timed == timed]
    models: list[Case] = []
    patterns = []
    for text in dict.fromkeys(filters):
        is_known = any(_matches(case, text) for case in cases)
        name = text.removeprefix("model/")
        if is_yaml(text) or is_checkpoint(text):
            models.append(model_case(text, timed))
        elif is_name(name) and not is_known:
            models.append(model_case(name, timed))
        elif is_known:
            patterns.append(text)
        else:
            starts = dict.fromkeys(case.name.rpartition("/")[0] for case in cases)
            raise ValueError(f"no case matches {text!r}; names start with {', '.join(starts)}")
    return models + [c for c in cases if not filters or any(_matches(c, p) for p in patterns)]


def resized(
    cases: Sequence[Case], shape: Shape | None = None, image_size: tuple[int, int] | None = None
) -> list[Case]:
    """Ops and layers at `shape`, and models at `image_size`.

    Cases that differed in size alone become one.
    """
    if shape and all(map(is_model, cases)):
        raise ValueError("--shape is for ops and layers; a model takes --image-size")
    if image_size and not any(map(is_model, cases)):
        raise ValueError("--image-size is for models; an op or a layer takes --shape")
    results = {}
    for case in cases:
        if is_model(case):
            result = _at_image_size(case, *image_size) if image_size else case
        else:
            result = _at_shape(case, shape) if shape else case
        results[result.name] = result
    return list(results.values())


def _at_shape(case: Case, shape: Shape) -> Case:
    group = case.name.rpartition("/")[0]
    try:
        if case.at_shape is None:
            raise ValueError("its shape is fixed")
        result = case.at_shape(shape)
        module, inputs = result.build()
        with use_backend("reference"), torch.no_grad():
            module.eval()(*inputs)
    except (ValueError, RuntimeError) as error:
        sizes = ",".join(map(str, shape))
        raise ValueError(f"{case.name} cannot take --shape {sizes}: {error}") from None
    return replace(result, name=f"{group}/{result.name}".rstrip("/"), timed=True)


def _at_image_size(case: Case, height: int, width: int) -> Case:
    stride = _stride(case.module())
    if height % stride or width % stride:
        raise ValueError(
            f"--image-size must be a multiple of {stride} for {case.name}, got {height},{width}"
        )
    ((batch, channels, _, _),) = case.input_shapes()
    size = height if height == width else f"{height}x{width}"
    name = re.sub(rf"-{IMAGE_SIZE}$", f"-{size}", case.name)
    return replace(case, name=name, shapes=[(batch, channels, height, width)])


def is_model(case: Case) -> bool:
    return case.name.startswith("model/")
