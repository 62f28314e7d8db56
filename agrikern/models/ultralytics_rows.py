"""Our layers, and registered blocks, as rows of an ultralytics YAML.

Its parser knows the widths of its own modules only. So it builds the model with a placeholder of
the same output width in each of our rows, and our modules then take their places.
"""

import copy
import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from agrikern.models.blocks import BLOCKS, Inputs
from agrikern.models.detector import ROW_ERRORS, output_like
from agrikern.models.grammar import Description, ModelError, Row
from agrikern.models.registry import REGISTERED, maker_of

PREFIX = "agrikern."  # chooses our block where ultralytics has one of that name
PROBE_SIZE = 16
HEADS = ("Detect", "IDetect")  # ultralytics' losses do not take their outputs

Parse = Callable[..., tuple[nn.Sequential, list[int]]]


@dataclass(frozen=True)
class _Description(Description):
    """With ultralytics' rule for widths."""

    max_channels: float = math.inf

    @classmethod
    def of(cls, config: Any) -> "_Description":
        scaling = config.get("depth_multiple", 1), config.get("width_multiple", 1), math.inf
        if scales := config.get("scales"):
            scaling = scales[config.get("scale") or next(iter(scales))]
        return cls(
            num_classes=config.get("nc"),
            in_channels=3,
            anchors=0,
            depth=scaling[0],
            width=scaling[1],
            max_channels=scaling[2],
            multiple=8,
            activation=None,
            rows=config["backbone"] + config["head"],
        )

    def scaled(self, channels: Any) -> int:
        if type(channels) is not int or channels < 1:
            raise ValueError(f"the first argument must be a channel count, got {channels!r}")
        return math.ceil(min(channels, self.max_channels) * self.width / 8) * 8


class _Builder:
    """Builds one model."""

    def __init__(self, parse: Parse, config: dict[str, Any], image_channels: int) -> None:
        self.parse = parse
        self.config = config
        self.image_channels = image_channels
        self.description = _Description.of(config)
        self.rows = list(self.description.rows)  # as its parser will get them

    def parsed(self, rows: list[Any]) -> tuple[nn.Sequential, list[int]]:
        config = copy.deepcopy(self.config | {"backbone": rows, "head": []})
        return self.parse(config, self.image_channels, verbose=False)

    def widths(self, index: int, sources: tuple[int, ...]) -> list[int]:
        """Of earlier rows' outputs. Its parser gives a BatchNorm2d the width of its source."""
        if index == 0:
            return [self.image_channels] * len(sources)
        norms = [[source, 1, "nn.BatchNorm2d", []] for source in sources]
        with torch.random.fork_rng(devices=[]):
            layers, _ = self.parsed(self.rows[:index] + norms)
        return [norm.num_features for norm in list(layers)[index:]]  # type: ignore[misc]

    def build(self, index: int) -> nn.Module:
        """Our module for this row, which gets its placeholder."""
        row = self.description.row(index)
        name = row.module.removeprefix(PREFIX)
        if name in HEADS:
            raise ValueError(f"agrikern's {name} has anchors, which ultralytics cannot train")
        sources = (row.route,) if isinstance(row.route, int) else row.route
        widths = self.widths(index, sources)
        layer: Any = maker_of(name)(self.description, row, Inputs(widths, strides=[]))
        maps = [torch.empty(0, width, PROBE_SIZE, PROBE_SIZE) for width in widths]
        output = output_like(layer, maps[0] if isinstance(row.route, int) else maps, batch_size=1)
        self.rows[index] = self._placeholder(row, sources, widths, output.shape[1])
        layer.i = index
        layer.f = row.sources
        layer.type = PREFIX + name
        layer.np = sum(parameter.numel() for parameter in layer.parameters())
        return layer

    def _placeholder(
        self, row: Row, sources: tuple[int, ...], widths: list[int], width: int
    ) -> list[Any]:
        first = row.sources if isinstance(row.sources, int) else row.sources[0]
        if width == widths[0]:
            return [first, 1, "nn.Identity", []]
        if width == sum(widths):
            return [list(sources), 1, "Concat", [1]]
        for nominal in row.arguments:
            if type(nominal) is int and nominal > 0 and self.description.scaled(nominal) == width:
                return [first, 1, "Conv", [nominal]]
        raise ValueError(
            f"{row.module} gives {width} channels, but ultralytics can only follow a row that "
            "keeps its input's width, adds up its inputs' widths, or gives a scaled argument"
        )


def _with_our_rows(parse: Parse, tasks: Any) -> Parse:
    def is_ours(name: str) -> bool:
        is_known = name in REGISTERED or (name in BLOCKS and not name.startswith("nn."))
        return name.startswith(PREFIX) or (is_known and not hasattr(tasks, name))

    @functools.wraps(parse)
    def parse_model(d: dict[str, Any], ch: int, verbose: bool = True) -> Any:
        indices = [i for i, row in enumerate(d["backbone"] + d["head"]) if is_ours(row[2])]
        if not indices:
            return parse(d, ch, verbose)
        builder = _Builder(parse, d, image_channels=ch)
        ours: dict[int, Any] = {}
        for index in indices:
            try:
                ours[index] = builder.build(index)
            except ROW_ERRORS as error:
                raise ModelError(f"{d.get('yaml_file', 'model')}, row {index}: {error}") from error
        layers, saved = builder.parsed(builder.rows)
        for index, layer in ours.items():
            layers[index] = layer
            sources = [layer.f] if isinstance(layer.f, int) else layer.f
            saved += [source % index for source in sources if source != -1]
        for layer in layers if verbose else ():
            tasks.LOGGER.info(f"{layer.i:>3}{layer.f!s:>20}{layer.np:>10}  {layer.type}")
        return layers, sorted(set(saved))

    return parse_model


@functools.cache
def register_with_ultralytics() -> None:
    """Lets the rows of ultralytics' YAMLs name our layers and registered blocks, in this process.

    Widths and repeats are scaled as ultralytics scales its own. A name that ultralytics has keeps
    its meaning, and `agrikern.` in front of it chooses ours.
    """
    tasks: Any = importlib.import_module("ultralytics.nn.tasks")
    tasks.parse_model = _with_our_rows(tasks.parse_model, tasks)
