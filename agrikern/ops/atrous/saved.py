"""What SAC's passes hand to each other."""

from typing import NamedTuple

from torch import Tensor

from agrikern.ops.atrous.arguments import Pointwise


class Switched(NamedTuple):
    mean: Tensor  # [B, C] of x
    u: Tensor
    switch: Tensor  # [B, 1, H′, W′]


class BlendGradients(NamedTuple):
    near: Tensor
    far: Tensor
    switch: Tensor
    post_context: Pointwise
    far_phases: Tensor | None = None  # `far` again, where gpu.py undoes the conv's dilation
