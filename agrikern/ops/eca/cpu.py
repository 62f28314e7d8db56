from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.maps import MapSpec, new_map, new_nchw
from agrikern.runtime.native import dense_floats, new_floats


class BoundEca:
    def __init__(self, x: MapSpec | None, size: int) -> None:
        """Without a spec, all maps are NCHW."""
        self._size = size
        self._is_nchw = x is None
        self._view = native.nchw if x is None else native.view
        self._new_like = new_nchw if x is None else new_map

    def _call(self, kernel: str, x: Tensor, *arguments: object) -> None:
        if self._is_nchw:
            native.call(f"{kernel}_nchw", *arguments)
        else:
            native.call(kernel, *arguments, native.spans_of(x))

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the means and the gate as [B, C]."""
        taps = native.floats(weight)
        shift = native.floats(bias)
        means = new_floats(*x.shape[:2])
        gate = new_floats(*x.shape[:2])
        out = self._new_like(x)
        inputs = self._view(x, x.dtype), (dense_floats(taps), dense_floats(shift), self._size)
        outputs = dense_floats(means), dense_floats(gate), self._view(out, x.dtype)
        self._call("eca_forward", x, *inputs, *outputs)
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
        grad_x = self._new_like(x) if needs_grad_x else None
        grad_weight = new_floats(1, 1, self._size)
        grad_bias = None if bias is None else new_floats(1)
        maps = self._view(grad, x.dtype), self._view(x, x.dtype)
        inputs = (dense_floats(taps), 0, self._size), dense_floats(means), dense_floats(gate)
        outputs = dense_floats(grad_weight), dense_floats(grad_bias), self._view(grad_x, x.dtype)
        self._call("eca_backward", x, *maps, *inputs, *outputs)
        return grad_x, grad_weight, grad_bias
