"""The layers between coordinate attention's pooling and its gates."""

from typing import Any, NamedTuple

from torch import Tensor

from agrikern.ops.activation import Activation
from agrikern.ops.gates.arguments import weight_dtypes
from agrikern.ops.norm import Norm, norm_operands, with_operands
from agrikern.runtime.maps import check_map, check_tensor, matmul_dtypes


class CoordinateGate(NamedTuple):
    """A strip is a row or a column. Its means v give u = activation(norm(squeeze · v + bias)).

    A row's gate is σ(rows · u + bias), and a column's σ(columns · u + bias). The weights are those
    of 1×1 convs. The norm takes its statistics over the rows and the columns together.
    """

    squeeze: Tensor
    rows: Tensor
    columns: Tensor
    squeeze_bias: Tensor | None = None
    rows_bias: Tensor | None = None
    columns_bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation = Activation("hardswish")

    @property
    def tensors(self) -> tuple[Any, ...]:
        """Of the three convs, in the order of CONV_FIELDS."""
        return self[: len(CONV_FIELDS)]

    @property
    def operands(self) -> tuple[Any, ...]:
        return *self.tensors, *norm_operands(self.norm)

    def with_operands(self, *operands: Any) -> "CoordinateGate":
        """The same settings with other tensors."""
        convs = dict(zip(CONV_FIELDS, operands, strict=False))
        norm = with_operands(self.norm, *operands[len(CONV_FIELDS) :])
        return CoordinateGate(**convs, norm=norm, activation=self.activation)


CONV_FIELDS = CoordinateGate._fields[:6]


class Strips(NamedTuple):
    """What backward needs. Each is in fp32, with every image's rows and then their columns."""

    means: Tensor  # [B·H + B·W, C]
    hidden: Tensor  # u, as a map of [1, hidden channels, B·H + B·W, 1]
    gates: Tensor  # as `means`


def check(x: Tensor, gate: CoordinateGate) -> None:
    check_map("x", x)
    check_map("gate.squeeze", gate.squeeze)
    batch, channels, height, width = x.shape
    hidden = len(gate.squeeze)
    if not hidden:
        raise ValueError("gate.squeeze must have at least 1 output channel, got 0")
    sizes = {
        "squeeze": (hidden, channels),
        "rows": (channels, hidden),
        "columns": (channels, hidden),
    }
    dtypes = weight_dtypes(x)
    for name, size in sizes.items():
        check_tensor(f"gate.{name}", getattr(gate, name), (*size, 1, 1), x.device, dtypes)
        if (bias := getattr(gate, f"{name}_bias")) is not None:
            check_tensor(f"gate.{name}_bias", bias, size[:1], x.device, dtypes)
    if gate.norm:
        gate.norm.check((batch, hidden, height + width, 1), x.device, matmul_dtypes(x)[0])
