"""The work that a call cannot avoid: the multiplies of our algorithms, and the bytes to move."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.weak import WeakTensorKeyDictionary

from agrikern.ops.conv import cpu, phases
from agrikern.ops.conv.arguments import Geometry
from agrikern.parity.runs import float_tensors
from agrikern.runtime.backend import use_backend
from agrikern.timing.contenders import Workload

aten: Any = torch.ops.aten
GRADIENTS = 2  # of a product, each with as many multiplies as it has itself


class Cost(NamedTuple):
    flops: float
    moved_bytes: int
    working_set: int  # the bytes of the inputs, weights and outputs


class _Savings(TorchDispatchMode):
    """Adds up the FLOPs of PyTorch's direct convs that our kernels do without."""

    def __init__(self, on_cpu: bool, passes: int) -> None:
        super().__init__()
        self.flops = 0.0
        self._on_cpu = on_cpu
        self._passes = passes
        self._upsampled_channels = WeakTensorKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        kind = func.overloadpacket
        if kind is aten.upsample_nearest2d and result.numel() == 4 * args[0].numel():
            self._upsampled_channels[result] = result.shape[1]
        elif kind in (aten.cat, aten.mul, aten._to_copy):  # on the way from an upsample to a conv
            maps = float_tensors(args)
            if channels := sum(self._upsampled_channels.get(x, 0) for x in maps):
                self._upsampled_channels[result] = min(channels, result.shape[1])
        elif kind is aten.convolution:
            x, weight, _, stride, padding, dilation, transposed, _, groups = args
            if x.ndim == 4 and not transposed:
                geometry = Geometry.of(stride, padding, dilation, groups)
                self._count(x, weight, geometry, result)
        return result

    def _count(self, x: Tensor, weight: Tensor, geometry: Geometry, out: Tensor) -> None:
        direct = 2 * out.numel() * weight.shape[1:].numel()
        share = self._share(x, weight, geometry, out) if self._on_cpu else 1
        is_image = self._passes > 1 and not x.requires_grad
        self.flops += direct * (self._passes - share * (self._passes - is_image))

    def _share(self, x: Tensor, weight: Tensor, geometry: Geometry, out: Tensor) -> float:
        upsampled = self._upsampled_channels.get(x, 0) / x.shape[1]
        if geometry.is_pointwise(weight):  # such sources are multiplied at a quarter of the pixels
            return 1 - 0.75 * upsampled
        if upsampled == 1 and phases.applies(weight, geometry):
            return ((weight.shape[2] + 1) / 2 / weight.shape[2]) ** 2
        return cpu.share_of_multiplies(x, weight, geometry, out.shape)


def least_cost(work: Workload) -> Cost:
    """Convs and matmuls, and each input, weight and output moved once per direction.

    A CPU's convs count as our kernels compute them, and a GPU's as direct convolutions.
    """
    setting = work.setting
    module = work.baseline(channels_last=False)
    inputs = work.arguments(channels_last=False)
    trains = setting.mode != "inference"
    passes = 1 + GRADIENTS * trains
    with (
        use_backend("reference"),
        setting.forward_pass(),
        FlopCounterMode(display=False) as counter,
        _Savings(on_cpu=setting.device.type == "cpu", passes=passes) as savings,
    ):
        outputs = module(*inputs)
    size = sum(x.nbytes for x in float_tensors((inputs, outputs, list(module.parameters()))))
    return Cost(
        flops=passes * counter.get_total_flops() - savings.flops,
        moved_bytes=size * (1 + trains),
        working_set=size,
    )
