from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.maps import MapSpec
from agrikern.runtime.native import dense_floats, new_floats, view


class BoundEca:
    def __init__(self, x: MapSpec, size: int) -> None:
        self._new_map = x.allocator()
        self._planes = x.shape[:2]
        self._size = size

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the means and the gate as [B, C]."""
        taps = native.floats(weight)
        shift = native.floats(bias)
        means = new_floats(*self._planes)
        gate = new_floats(*self._planes)
        out = self._new_map()
        inputs = (
            view(x, x.dtype),
            (dense_floats(taps), dense_floats(shift), self._size),
            native.spans_of(x),
        )
        native.call(
            "eca_forward", *inputs, dense_floats(means), dense_floats(gate), native.fresh_view(out)
        )
        return out, means, gate

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        means: Tensor,
        gate: Tensor,
        needs_grad_x: bool,
    ) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """Of x, the weight and the bias."""
        taps = native.floats(weight)
        grad_x = self._new_map() if needs_grad_x else None
        grad_weight = new_floats(1, 1, self._size)
        grad_bias = None if bias is None else new_floats(1)
        maps = view(grad, x.dtype), view(x, x.dtype)
        inputs = (
            (dense_floats(taps), 0, self._size),
            native.spans_of(x),
            dense_floats(means),
            dense_floats(gate),
        )
        outputs = dense_floats(grad_weight), dense_floats(grad_bias), view(grad_x, x.dtype)
        native.call("eca_backward", *maps, *inputs, *outputs)
        return grad_x, grad_weight, grad_bias
