"""What a detector costs, counted as the studies count it."""

from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from agrikern.models import Detector
from agrikern.runtime.copies import deep_copy
from agrikern.swap import restore

aten = torch.ops.aten
COUNTED = (aten.convolution, aten.addmm, aten.mm)  # convs and Linears, without attention's products


class Cost(NamedTuple):
    parameters: int
    gflops: float  # of one square image
    size_mib: float  # of the weights in fp16, or of an ONNX file


def cost_of(model: Detector, image_size: int) -> Cost:
    """`image_size` is a multiple of the model's stride."""
    shapes_only = restore(deep_copy(model)).to("meta").eval().requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        shapes_only(torch.empty(1, model.in_channels, image_size, image_size, device="meta"))
    flops = counter.get_flop_counts()["Global"]
    return Cost(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        gflops=sum(flops.get(operation, 0) for operation in COUNTED) / 1e9,
        size_mib=sum(2 * tensor.numel() for tensor in model.state_dict().values()) / 2**20,
    )
