"""The conv gradients that come from PyTorch: oneDNN on the CPU and cuDNN on the GPU."""

import torch
from torch import Tensor

from agrikern.ops.conv.arguments import Geometry


def pytorch_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, of_x: bool, of_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    if not (of_x or of_weight):
        return None, None
    stride, padding, dilation, groups = geometry
    options = stride, padding, dilation, False, (0, 0), groups, (of_x, of_weight, False)
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *options)[:2]
