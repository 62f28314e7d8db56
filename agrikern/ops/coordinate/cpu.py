"""The passes over the map are kernels. The convs on its strips are PyTorch's GEMMs, in fp32."""

from functools import partial

import torch
from torch import Tensor

from agrikern.ops.autograd import with_strides_of
from agrikern.ops.coordinate.arguments import CoordinateGate, Strips
from agrikern.runtime import native
from agrikern.runtime.maps import MapSpec, new_nchw
from agrikern.runtime.native import dense_floats, fresh_view, nchw, new_floats, view


def _matrix(weight: Tensor) -> Tensor:
    return weight.flatten(1).float()


# Each product has an `out`, which autocast leaves alone.
def _conv(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, _matrix(weight).T, out=out)
    else:
        torch.addmm(bias.float(), x, _matrix(weight).T, out=out)


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    product = torch.mm(grad.T, x, out=new_floats(*weight.shape[:2]))
    return with_strides_of(weight, product.view(weight.shape))


def _bias_gradient(grad: Tensor, bias: Tensor | None) -> Tensor | None:
    return None if bias is None else grad.sum(0)


def _as_matrix(hidden: Tensor) -> Tensor:
    """[strips, hidden channels], in place."""
    _, channels, strips, _ = hidden.shape
    return hidden.as_strided((strips, channels), (channels, 1))


class BoundCoordinates:
    def __init__(self, x: MapSpec, hidden: MapSpec) -> None:
        batch, channels, height, width = x.shape
        self._dtype = x.dtype
        self._sides = batch * height, batch * width
        self._new_map = x.allocator()
        self._new_hidden = hidden.allocator()
        self._new_strips = partial(new_floats, sum(self._sides), channels)

    def _split(self, strips: Tensor) -> tuple[Tensor, ...]:
        """The rows and the columns."""
        return strips.split_with_sizes(self._sides)

    def _pool(self, x: Tensor, means: Tensor) -> None:
        native.call("strip_means", view(x, self._dtype), dense_floats(means))

    def _scale(self, x: Tensor, logits: Tensor) -> Tensor:
        """It leaves the gates in `logits`."""
        out = self._new_map()
        native.call(
            "apply_strip_gates", view(x, self._dtype), dense_floats(logits), fresh_view(out)
        )
        return out

    def squeeze(self, x: Tensor, gate: CoordinateGate) -> tuple[Tensor, Tensor]:
        """The strips' means, and the first conv of them."""
        means = self._new_strips()
        squeezed = self._new_hidden()
        self._pool(x, means)
        _conv(means, gate.squeeze, gate.squeeze_bias, out=_as_matrix(squeezed))
        return means, squeezed

    def apply(self, x: Tensor, hidden: Tensor, gate: CoordinateGate) -> tuple[Tensor, Tensor]:
        """The output and the gates."""
        gates = self._new_strips()
        rows, columns = self._split(_as_matrix(hidden))
        row_logits, column_logits = self._split(gates)
        _conv(rows, gate.rows, gate.rows_bias, out=row_logits)
        _conv(columns, gate.columns, gate.columns_bias, out=column_logits)
        return self._scale(x, gates), gates

    def gate_gradients(
        self, grad: Tensor, x: Tensor, gates: Tensor, gate: CoordinateGate
    ) -> tuple[Tensor, Tensor]:
        """Of the gates' logits, and of the hidden map."""
        grad_logits = self._new_strips()
        maps = view(grad, self._dtype), view(x, self._dtype)
        native.call("strip_logit_gradient", *maps, dense_floats(gates), dense_floats(grad_logits))
        grad_hidden = self._new_hidden()
        of_rows, of_columns = self._split(grad_logits)
        to_rows, to_columns = self._split(_as_matrix(grad_hidden))
        torch.mm(of_rows, _matrix(gate.rows), out=to_rows)
        torch.mm(of_columns, _matrix(gate.columns), out=to_columns)
        return grad_logits, grad_hidden

    def input_gradient(
        self, grad: Tensor, gates: Tensor, grad_squeezed: Tensor, gate: CoordinateGate
    ) -> Tensor:
        grad_means = self._new_strips()
        torch.mm(_as_matrix(grad_squeezed), _matrix(gate.squeeze), out=grad_means)
        grad_x = self._new_map()
        inputs = view(grad, self._dtype), dense_floats(gates), dense_floats(grad_means)
        native.call("strip_input_gradient", *inputs, fresh_view(grad_x))
        return grad_x

    def conv_gradients(
        self, strips: Strips, grad_squeezed: Tensor, grad_logits: Tensor, gate: CoordinateGate
    ) -> CoordinateGate:
        """Each in the field of its tensor."""
        of_squeezed = _as_matrix(grad_squeezed)
        of_rows, of_columns = self._split(grad_logits)
        rows, columns = self._split(_as_matrix(strips.hidden))
        return CoordinateGate(
            squeeze=_weight_gradient(of_squeezed, strips.means, gate.squeeze),
            rows=_weight_gradient(of_rows, rows, gate.rows),
            columns=_weight_gradient(of_columns, columns, gate.columns),
            squeeze_bias=_bias_gradient(of_squeezed, gate.squeeze_bias),
            rows_bias=_bias_gradient(of_rows, gate.rows_bias),
            columns_bias=_bias_gradient(of_columns, gate.columns_bias),
        )


class BoundNchw(BoundCoordinates):
    """For inference."""

    def _pool(self, x: Tensor, means: Tensor) -> None:
        native.call("strip_means_nchw", nchw(x, self._dtype), dense_floats(means))

    def _scale(self, x: Tensor, logits: Tensor) -> Tensor:
        out = new_nchw(x)
        inputs = nchw(x, self._dtype), dense_floats(logits)
        native.call("apply_strip_gates_nchw", *inputs, nchw(out, self._dtype))
        return out
