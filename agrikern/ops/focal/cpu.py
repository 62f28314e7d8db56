from torch import Tensor

from agrikern.ops.focal.reference import Focus
from agrikern.runtime import native
from agrikern.runtime.native import dense, dense_floats, new_floats


def forward(logits: Tensor, targets: Tensor, focus: Focus) -> tuple[Tensor, Tensor]:
    """The losses, and their derivatives in the logits."""
    count = len(logits)
    losses = new_floats(count)
    slopes = new_floats(count)
    inputs = dense(logits, count), dense(targets, count), count, focus
    native.call("focal_loss", *inputs, dense_floats(losses), dense_floats(slopes))
    return losses, slopes
