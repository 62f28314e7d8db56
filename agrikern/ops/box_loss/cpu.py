from torch import Tensor

from agrikern.runtime import native
from agrikern.runtime.native import dense, dense_floats, new_floats


def forward(boxes: Tensor, targets: Tensor, kind: int) -> tuple[Tensor, Tensor]:
    """The losses, [n], and their gradients in `boxes`."""
    count = len(boxes)
    losses = new_floats(count)
    slopes = new_floats(count, 4)
    inputs = dense(boxes, 4 * count), dense(targets, 4 * count), count, kind
    native.call("box_loss", *inputs, dense_floats(losses), dense_floats(slopes))
    return losses, slopes
