"""The models that have a name."""

from os import PathLike
from pathlib import Path

from agrikern.models.ablations import with_changes
from agrikern.models.detector import Detector
from agrikern.models.grammar import ModelError, read_yaml

CONFIGS = Path(__file__).parent / "configs"
YOLOV5_SIZES = {
    "n": (0.33, 0.25),
    "s": (0.33, 0.5),
    "m": (0.67, 0.75),
    "l": (1.0, 1.0),
    "x": (1.33, 1.25),
}

NAMES = (
    *(f"yolov5{size}" for size in YOLOV5_SIZES),
    *sorted(path.stem for path in CONFIGS.glob("*.yaml") if path.stem != "yolov5"),
)


def is_name(model: object) -> bool:
    """One of NAMES, perhaps with changes, as in yolov5s+ghost+cbam."""
    if not isinstance(model, str):
        return False
    base, *changes = model.split("+")
    return base in NAMES and all(map(str.isalnum, changes))


def is_yaml(model: str) -> bool:
    return Path(model).suffix.lower() in (".yaml", ".yml")


def is_checkpoint(model: str) -> bool:
    """By its suffix, or by being any other file than a YAML."""
    is_file = not is_name(model) and not is_yaml(model) and Path(model).is_file()
    return is_file or Path(model).suffix.lower() in (".pt", ".pth", ".safetensors")


def create(model: str | PathLike[str], num_classes: int | None = None) -> Detector:
    """Builds a model with fresh weights, from a name or from the path of a YAML."""
    if is_name(model):
        base, *changes = str(model).split("+")
        size = YOLOV5_SIZES.get(base.removeprefix("yolov5"))
        family = "yolov5" if size else base
        config = read_yaml(CONFIGS / f"{family}.yaml")
        if changes:
            config = with_changes(config, family, changes)
        if size:
            config["depth_multiple"], config["width_multiple"] = size
    elif Path(model).is_file():
        config = read_yaml(Path(model))
    else:
        raise ModelError(
            f"model must be a YAML file or one of {', '.join(NAMES)}, got {str(model)!r}"
        )
    if num_classes is not None:
        if type(num_classes) is not int or num_classes < 1:
            raise ValueError(f"num_classes must be a positive integer, got {num_classes!r}")
        config = config | {"nc": num_classes} if isinstance(config, dict) else config
    return Detector(config, origin=str(model))
