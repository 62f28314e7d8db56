import torch.nn.functional as F
from torch import Tensor


def max_pool_2x2(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 2)
