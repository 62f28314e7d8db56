"""Reads a model's description in the hosts' YAML grammar. Nothing in it is ever evaluated."""

import ast
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from torch import nn

Route = int | tuple[int, ...]

MAX_BYTES = 1 << 20
MAX_ROWS = 2000
MAX_REPEATS = 100
MAX_BLOCKS = 4000  # the repeats of all rows together
MAX_ANCHORS = 100
MAX_VALUES = 200_000  # with every alias counted in full
MAX_CLASSES = 50_000
MAX_CHANNELS = 16_384

ACTIVATIONS = {
    cls.__name__: cls
    for cls in (
        nn.SiLU,
        nn.ReLU,
        nn.LeakyReLU,
        nn.ReLU6,
        nn.Hardswish,
        nn.Mish,
        nn.GELU,
        nn.ELU,
        nn.Identity,
    )
}


class ModelError(ValueError):
    """A model's description or checkpoint cannot be used. The message names the place."""


def read_yaml(path: Path, loader: Any = yaml.SafeLoader) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ModelError(f"{path}: a YAML file may have {MAX_BYTES} bytes at most")
    if (place := content.find(":\N{NO-BREAK SPACE}".encode())) >= 0:  # as pasted from a web page
        line = content.count(b"\n", 0, place) + 1
        raise ModelError(
            f"{path}, line {line}: has a no-break space after a colon; type a plain one"
        )
    try:
        return yaml.load(content, loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ModelError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None


def _check_size(config: Any) -> None:
    """Aliases can make a short file vast, or a part of itself."""
    waiting = [(config, 0)]
    count = 0
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, dict | list | tuple):
            count += len(value)
            if count > MAX_VALUES or depth > 10:
                raise ValueError(f"a model may have {MAX_VALUES} values, nested 10 deep, at most")
            waiting += [
                (x, depth + 1) for x in (value.values() if isinstance(value, dict) else value)
            ]


def parse_value(value: Any, names: dict[str, Any]) -> Any:
    """A YAML argument: a literal, one of `names`, an activation such as nn.ReLU(), or a word."""
    if not isinstance(value, str):
        return value
    if value in names:
        return names[value]
    try:
        node = ast.parse(value.strip(), mode="eval").body
        if isinstance(node, ast.Name):
            return node.id
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        cls = ACTIVATIONS[ast.unparse(node.func).removeprefix("torch.").removeprefix("nn.")]
        options = {keyword.arg or "": ast.literal_eval(keyword.value) for keyword in node.keywords}
        return cls(*map(ast.literal_eval, node.args), **options)
    except (SyntaxError, ValueError, KeyError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            f"cannot read {value!r}: use a number, a list, a word, or one of "
            + ", ".join(f"nn.{name}()" for name in ACTIVATIONS)
        ) from None


@dataclass(frozen=True)
class Row:
    sources: int | list[int]  # as written
    route: Route
    repeats: int  # after the depth multiple
    module: str
    arguments: list[Any]


@dataclass(frozen=True)
class Description:
    """The top level of a model YAML."""

    num_classes: int
    in_channels: int
    anchors: list[list[float]] | int
    depth: float
    width: float
    multiple: int
    activation: str | None
    rows: list[Any]

    @classmethod
    def of(cls, config: Any) -> "Description":
        if not isinstance(config, dict):
            raise ValueError("a model is a mapping with the keys nc, anchors, backbone and head")
        _check_size(config)
        if missing := [key for key in ("nc", "anchors", "backbone", "head") if key not in config]:
            raise ValueError(f"the key {missing[0]} is missing")
        if not all(isinstance(config[part], list) for part in ("backbone", "head")):
            raise ValueError("backbone and head must be lists of rows")
        rows = config["backbone"] + config["head"]
        if not 0 < len(rows) <= MAX_ROWS:
            raise ValueError(f"a model has 1 to {MAX_ROWS} rows, got {len(rows)}")

        def positive(key: str, default: Any, *types: type) -> Any:
            value = default if config.get(key) is None else config[key]
            if type(value) not in types or not 0 < value < math.inf:
                raise ValueError(f"{key} must be a positive {types[-1].__name__}, got {value!r}")
            return value

        if positive("nc", None, int) > MAX_CLASSES:
            raise ValueError(f"nc may be {MAX_CLASSES} at most, got {config['nc']}")
        if isinstance(config["anchors"], int) and not 0 < config["anchors"] <= MAX_ANCHORS:
            raise ValueError(
                f"a count of anchors must be 1 to {MAX_ANCHORS}, got {config['anchors']}"
            )
        # Each module takes a while to build, so the sum is refused before any is.
        repeats = (
            row[1] for row in rows if isinstance(row, list) and row[1:] and type(row[1]) is int
        )
        if (
            sum(min(n, 10**6) for n in repeats)
            * min(positive("depth_multiple", 1, int, float), 10**6)
            > MAX_BLOCKS
        ):
            raise ValueError(f"the repeats of all rows may add up to {MAX_BLOCKS} at most")
        return cls(
            num_classes=positive("nc", None, int),
            in_channels=positive("ch", 3, int),
            anchors=config["anchors"],
            depth=positive("depth_multiple", 1, int, float),
            width=positive("width_multiple", 1, int, float),
            multiple=positive("channel_multiple", 8, int),
            activation=config.get("activation"),
            rows=rows,
        )

    def scaled(self, channels: Any) -> int:
        if type(channels) is not int or channels < 1:
            raise ValueError(f"the first argument must be a channel count, got {channels!r}")
        count = self.anchors if isinstance(self.anchors, int) else len(self.anchors[0]) // 2
        if channels == count * (self.num_classes + 5):
            return channels
        scaled = math.ceil(min(channels, 1 << 40) * self.width / self.multiple) * self.multiple
        if scaled > MAX_CHANNELS:
            raise ValueError(f"a row may have {MAX_CHANNELS} channels at most, got {scaled}")
        return scaled

    def row(self, index: int) -> Row:
        match self.rows[index]:
            case [int() | list() as sources, int(repeats), str(module), list(arguments)]:
                pass
            case _:
                raise ValueError("a row is [from, repeats, module, [arguments]]")
        listed = [sources] if isinstance(sources, int) else sources
        first = -1 if index == 0 else 0
        absolute = [f + index * (f < 0) for f in listed if type(f) is int]
        if (
            not listed
            or len(absolute) < len(listed)
            or not all(first <= f < index for f in absolute)
        ):
            raise ValueError(f"from must name earlier rows, got {sources}")
        repeats = max(round(repeats * self.depth), 1) if repeats > 1 else repeats
        if not 0 < repeats <= MAX_REPEATS:
            raise ValueError(f"repeats must be 1 to {MAX_REPEATS}, got {repeats}")
        names = {"nc": self.num_classes, "anchors": self.anchors}
        values = [parse_value(argument, names) for argument in arguments]
        return Row(sources, route(sources, index), repeats, module, values)


def route(sources: int | list[int], index: int) -> Route:
    """A layer's `f` as absolute rows. Row −1 is the image."""
    if isinstance(sources, int):
        return sources + index if sources < 0 else sources
    return tuple(source + index if source < 0 else source for source in sources)
