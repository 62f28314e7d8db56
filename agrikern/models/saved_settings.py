"""Compares the modules of a host's checkpoint with those that its YAML builds.

Forks edit their blocks and their parser as well as their YAML, so the saved modules have the last
word. Each saved attribute and child is equal, becomes an override, is listed here as having no
bearing on the result, or is refused.
"""

from typing import Any

from torch import Tensor, nn

from agrikern import layers
from agrikern.layers.evc import LightMLP, VisualCenter
from agrikern.models.detector import Detector, own_name
from agrikern.models.grammar import ACTIVATIONS
from agrikern.models.overrides import is_settable

# fmt: off
BOOKKEEPING = {
    "training", "inplace", "type", "np", "name", "forward", "process_group", "qconfig",
    "recompute_scale_factor", "data_format", "INF",
}
# What the weights' names and shapes already show.
SHAPES = {
    "c", "c_", "c1", "c2", "channel", "channels", "chanel_in", "in_channel", "in_channels",
    "in_dim", "in_planes", "out_channel", "out_channels", "hidden", "n_dims", "ratio", "reduction",
    "kernel_size", "k_size", "groups", "order", "num_codes", "deploy", "res_conv",
    "use_layer_scale", "use_deform", "pos", "pos_emb", "no_spatial",
}
# A head's caches and export switches, and how its implicit layers were initialised.
OF_HEADS = {
    "grid", "anchor_grid", "dynamic", "onnx_dynamic", "export", "end2end", "include_nms", "concat",
    "mean", "std",
}
# fmt: on
OUR_NAMES = {"shortcut": "add", "eps": "epsilon", "dims": "widths", "dimension": "d"}
# What a block does where it has no such attribute, as SAC, which is a Conv2d in the forks.
DEFAULTS = {"padding_mode": "zeros", "transposed": False, "output_padding": 0}

SAME_KINDS = {
    "SyncBatchNorm": "BatchNorm2d",
    "BatchNormXd": "BatchNorm2d",
    "HorLayerNorm": "LayerNorm",
    "h_swish": "Hardswish",
}
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
IDENTITIES = ("Identity", "Dropout", "Dropout2d", "DropPath")  # in eval mode
ACTIVATION_OPTIONS = ("negative_slope", "alpha", "approximate")

# What our blocks do with functions, and the forks' with children that have no weights.
FUNCTIONS: dict[type, tuple[str, ...]] = {
    layers.BiFPN_Add2: ("SiLU",),
    layers.BiFPN_Add3: ("SiLU",),
    layers.CBAM: ("AdaptiveAvgPool2d", "AdaptiveMaxPool2d", "ReLU", "Sigmoid"),
    layers.CoordAtt: ("AdaptiveAvgPool2d", "Sigmoid"),
    layers.CrissCrossAttention: ("Softmax",),
    layers.ECA: ("AdaptiveAvgPool2d", "Sigmoid"),
    layers.HorBlock: ("GELU",),
    layers.MHSA: ("Softmax",),
    layers.NAM: ("Sigmoid",),
    layers.SE: ("AdaptiveAvgPool2d", "ReLU", "Sigmoid"),
    layers.SimAM: ("Sigmoid",),
    LightMLP: ("GELU",),
    nn.Hardswish: ("h_sigmoid", "ReLU6"),
    VisualCenter: ("Mean", "ReLU", "Sigmoid"),
}
FUNCTION_SETTINGS: dict[str, dict[str, tuple[Any, ...]]] = {
    "AdaptiveAvgPool2d": {"output_size": (1,)},
    "AdaptiveMaxPool2d": {"output_size": (1,)},
    "GELU": {"approximate": ("none",)},
    "Mean": {"dim": (1,)},
    "Softmax": {"dim": (-1, 3)},
}
# Where one block's differ from those.
BLOCK_SETTINGS: dict[tuple[type, str], dict[str, tuple[Any, ...]]] = {
    (layers.CoordAtt, "AdaptiveAvgPool2d"): {"output_size": ((None, 1), (1, None))},
}


def find_overrides(model: Detector, saved: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError for what no override can express. `saved` is of `pickles.named_modules`."""
    ours = dict(model.named_modules(remove_duplicate=False))
    saved_paths = {own_name(prefix)[:-1] for prefix in saved}
    overrides: dict[str, Any] = {}
    for prefix, theirs in saved.items():
        path = own_name(prefix)[:-1]
        parent, _, name = path.rpartition(".")
        if not path:  # the root holds the trainer's notes, which no forward reads
            continue
        if path not in ours:
            overrides |= _of_extra_child(path, theirs, ours, saved_paths)
        elif is_settable(ours[parent], name):
            if (activation := _activation(path, theirs)) != _activation(path, ours[path]):
                overrides[path] = activation
        else:
            _check_kind(path, theirs, ours[path])
            overrides |= _of_attributes(path, theirs, ours[path], model)
    return overrides


def _kind(module: Any) -> str:
    name = type(module).__name__
    if name == "Sequential" and not vars(module)["_modules"]:
        return "Identity"
    return SAME_KINDS.get(name, name)


def _is_torch_leaf(module: Any) -> bool:
    is_container = type(module).__name__ in (cls.__name__ for cls in CONTAINERS)
    return type(module).__module__.startswith("torch.") and not is_container


def _check_kind(path: str, theirs: Any, ours: nn.Module) -> None:
    """Forks name their own classes freely, so only PyTorch's are told apart by name."""
    if (_is_torch_leaf(ours) or _is_torch_leaf(theirs)) and _kind(theirs) != _kind(ours):
        raise ValueError(f"{path} is a {_kind(theirs)}, but its YAML gives a {_kind(ours)}")


def _activation(path: str, module: Any) -> str:
    """As a YAML writes it."""
    if _kind(module) not in ACTIVATIONS:
        raise ValueError(f"{path} is a {_kind(module)}; known are {', '.join(ACTIVATIONS)}")
    options = [f"{key}={vars(module)[key]!r}" for key in ACTIVATION_OPTIONS if key in vars(module)]
    return f"nn.{_kind(module)}({', '.join(options)})"


def _plain(value: Any) -> Any:
    """Makes 3, (3, 3) and [3, 3] equal, a tensor equal to its values, and Identity to None."""
    if isinstance(value, nn.Identity):  # a child that was switched off
        return None
    value = value.tolist() if isinstance(value, Tensor) else value
    if not isinstance(value, list | tuple):
        return value
    items = tuple(map(_plain, value))
    return items[0] if len(items) == 2 and items[0] == items[1] else items


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(value.tolist())[:60]
    is_literal = isinstance(value, int | float | str | list | tuple | dict | None)
    return repr(value)[:60] if is_literal else getattr(value, "__name__", type(value).__name__)


def _of_attributes(path: str, theirs: Any, ours: nn.Module, model: Detector) -> dict[str, Any]:
    ignored = BOOKKEEPING
    if isinstance(model.get_submodule(".".join(path.split(".")[:2])), layers.Detect):
        ignored = ignored | OF_HEADS
    overrides = {}
    for key, value in vars(theirs).items():
        if key.startswith("_") or key in ignored or OUR_NAMES.get(key) in vars(theirs):
            continue
        name = OUR_NAMES[key] if hasattr(ours, OUR_NAMES.get(key, "")) else key
        if hasattr(ours, name) or name in DEFAULTS:
            expected = getattr(ours, name, DEFAULTS.get(name))
            if _plain(value) == _plain(expected):
                continue
            if not is_settable(ours, name):
                raise ValueError(
                    f"{path} has {key} {_shown(value)}, but its YAML gives {_shown(expected)}"
                )
            overrides[f"{path}.{name}"] = bool(value) if name == "add" else value
        elif value is not None and key not in SHAPES:
            raise ValueError(
                f"{path} has {key} {_shown(value)}, a setting that agrikern's block lacks"
            )
    return overrides


def _of_extra_child(
    path: str, theirs: Any, ours: dict[str, nn.Module], saved_paths: set[str]
) -> dict[str, Any]:
    """A saved module that we lack must do what the block around it does anyway."""
    kind = _kind(theirs)
    owner = path
    while owner not in ours or isinstance(ours[owner], CONTAINERS):
        owner = owner.rpartition(".")[0]
    block = ours[owner]
    if kind == "DropPath" and is_settable(block, "drop_path"):
        return {f"{owner}.drop_path": vars(theirs).get("drop_prob") or 0.0}
    if kind in IDENTITIES or type(theirs).__name__ in (cls.__name__ for cls in CONTAINERS):
        return {}
    # An activation under another name, such as `relu` for `act`.
    if is_settable(block, "act") and f"{owner}.act" not in saved_paths and kind in ACTIVATIONS:
        return {f"{owner}.act": _activation(path, theirs)}
    if kind not in FUNCTIONS.get(type(block), ()):
        raise ValueError(f"{path} is a {kind}, which agrikern's {type(block).__name__} lacks")
    settings = BLOCK_SETTINGS.get((type(block), kind), FUNCTION_SETTINGS.get(kind, {}))
    for key, allowed in settings.items():
        value = vars(theirs).get(key, allowed[0])
        if _plain(value) not in allowed:
            raise ValueError(f"{path} has {key} {_shown(value)}, but agrikern's has {allowed[0]!r}")
    return {}
