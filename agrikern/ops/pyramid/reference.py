from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def pyramid_pool(x: Tensor, sizes: Sequence[int], cascade: bool) -> Tensor:
    levels: list[Tensor] = []
    for size in sizes:
        source = levels[-1] if cascade and levels else x
        levels.append(F.max_pool2d(source, size, stride=1, padding=size // 2))
    return torch.cat(levels, 1)
