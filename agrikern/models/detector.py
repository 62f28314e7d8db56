"""A detector built from a description in the hosts' grammar."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from agrikern import layers
from agrikern.layers.base import Layer
from agrikern.models.blocks import Inputs
from agrikern.models.budget import Budget
from agrikern.models.grammar import Description, ModelError, Row, parse_value
from agrikern.models.overrides import apply_overrides
from agrikern.models.registry import REGISTERED, maker_of
from agrikern.runtime.backend import use_backend

PROBE_SIZE = 256  # rows are built against an empty batch of this size, to learn their shapes
# What a module's constructor or forward raises for a wrong argument.
ROW_ERRORS = (
    ValueError,
    TypeError,
    RuntimeError,
    AttributeError,
    LookupError,
    ArithmeticError,
    AssertionError,
)


class Detector(Layer):
    """Has the hosts' state-dict keys and outputs, and their `model`, `stride` and `names`."""

    def __init__(self, config: dict[str, Any], origin: str = "model") -> None:
        """`origin` names the description in error messages."""
        super().__init__()
        try:
            description = Description.of(config)
        except ValueError as error:
            raise ModelError(f"{origin}: {error}") from None
        self.yaml = copy.deepcopy(config)
        self.nc = description.num_classes
        self.in_channels = description.in_channels
        self.names = {i: str(i) for i in range(self.nc)}
        self.image_size = 640  # that it was trained at
        self.model: Any = nn.Sequential()
        self.save: list[int] = []  # the rows that a later one than the next reads
        self.input_strides: list[float] = []  # of each row's first input

        outputs: dict[int, Any] = {
            -1: torch.empty(0, description.in_channels, PROBE_SIZE, PROBE_SIZE)
        }
        budget = Budget()
        for index in range(len(description.rows)):
            try:
                outputs[index] = self._append(description, description.row(index), outputs, budget)
            except ROW_ERRORS as error:
                reason = str(error).partition("\n")[0][:400] or type(error).__name__
                raise ModelError(f"{origin}, row {index}: {reason}") from None
        for module in self.modules():
            if type(module) is nn.BatchNorm2d:
                module.eps = 1e-3
                module.momentum = 0.03
        try:
            apply_overrides(self, config.get("overrides", {}))
        except ValueError as error:
            raise ModelError(f"{origin}: {error}") from None

    def _append(
        self, description: Description, row: Row, outputs: dict[int, Any], budget: Budget
    ) -> Any:
        make = maker_of(row.module)
        index = len(self.model)
        rows = [row.route] if isinstance(row.route, int) else row.route
        maps = [outputs[i] for i in rows]
        inputs = Inputs([x.shape[1] for x in maps], [PROBE_SIZE / x.shape[2] for x in maps])
        with budget:
            layer: Any = make(description, row, inputs)
        if description.activation:
            _set_default_activation(layer, description.activation, row.arguments)
        layer.i = index
        layer.f = row.sources
        self.model.append(layer)
        self.input_strides.append(inputs.strides[0])
        written = row.sources if isinstance(row.sources, list) else [row.sources]
        self.save = sorted(
            {*self.save, *(i for i, f in zip(rows, written, strict=True) if f != -1)}
        )
        # Many blocks reshape to -1, which an empty batch does not allow. Ours do not.
        batch_size = int(row.module in REGISTERED)
        return output_like(layer, maps[0] if isinstance(row.route, int) else maps, batch_size)

    @property
    def stride(self) -> Tensor:
        return self.model[-1].stride

    def forward(self, x: Any) -> Any:
        kept: list[Any] = []
        for layer in self.model:
            if isinstance(layer.f, list):
                x = [x if row == -1 else kept[row] for row in layer.f]
            elif layer.f != -1:
                x = kept[layer.f]
            x = layer(x)
            kept.append(x if layer.i in self.save else None)
        return x

    def fuse(self) -> "Detector":
        """Folds BN, RepConv's branches and the implicit layers in place, as the hosts do."""
        layers.fuse(self)
        return self

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for key in list(state_dict):
            if key.startswith(prefix) and own_name(key) not in state_dict:
                state_dict[own_name(key)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def output_like(layer: nn.Module, x: Any, batch_size: int) -> Any:
    """An empty batch of what a new layer gives for maps like `x`, run on so many blank images."""
    blank = tree_map_only(Tensor, lambda x: x.new_zeros((batch_size, *x.shape[1:])), x)
    with torch.no_grad(), use_backend("reference"):
        output = layer.eval()(blank)
    layer.train()
    return tree_map_only(Tensor, lambda y: y.new_empty((0, *y.shape[1:])), output)


def own_name(name: str) -> str:
    """Our path for a fork's module or tensor. Its NAMAttention wraps what is our whole NAM."""
    return name.replace(".Channel_Att.", ".")


def _set_default_activation(layer: nn.Module, text: str, arguments: list[Any]) -> None:
    """The YAML's `activation` replaces each Conv's SiLU, unless the row asked for that one."""
    for module in list(layer.modules()):
        if (
            isinstance(module, layers.Conv)
            and type(module.act) is nn.SiLU
            and module.act not in arguments
        ):
            activation = parse_value(text, {})
            if not isinstance(activation, nn.Module):
                raise ValueError(f"activation must be a call such as nn.ReLU(), got {text!r}")
            module.act = activation
