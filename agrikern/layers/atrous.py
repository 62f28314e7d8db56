"""Switchable atrous convolution, in mmcv's form and in the YOLO forks'."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.layers.conv import make_activation
from agrikern.layers.stock import is_centred, tail_of
from agrikern.ops.atrous import SwitchableAtrous
from agrikern.ops.atrous.arguments import Atrous, Pointwise, dilated
from agrikern.ops.atrous.reference import local_mean, standardize
from agrikern.ops.conv.arguments import Geometry


class SAC(Layer):
    """A learnt blend, per pixel, of a conv and the same conv at three times the dilation.

    The arguments and keys are mmcv's. `bias` has no effect: it is there so checkpoints load.
    """

    weight_gamma: Tensor
    weight_beta: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if 2 * padding != dilation * (kernel_size - 1):
            raise ValueError(
                "SAC needs an odd kernel_size and a padding of half its dilated size, got "
                f"kernel_size {kernel_size}, dilation {dilation} and padding {padding}"
            )
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, groups=groups, bias=bias)
        self.stride, self.padding, self.dilation, self.groups = Geometry.of(
            stride, padding, dilation, groups
        )
        self.weight = conv.weight
        self.bias = conv.requires_grad_(False).bias
        self.weight.requires_grad_()
        self.weight_diff = nn.Parameter(torch.zeros_like(conv.weight))
        self.register_buffer("weight_gamma", torch.ones(out_channels, 1, 1, 1))
        self.register_buffer("weight_beta", torch.zeros(out_channels, 1, 1, 1))
        self.switch = _constant_conv(in_channels, 1, bias=1.0)
        self.pre_context = _constant_conv(in_channels, in_channels, bias=0.0)
        self.post_context = _constant_conv(out_channels, out_channels, bias=0.0)

    def _tail(self) -> list[nn.Module]:
        return []

    def forward(self, x: Tensor) -> Tensor:
        geometry = Geometry(self.stride, self.padding, self.dilation, self.groups)
        weight = standardize(self.weight, self.weight_gamma, self.weight_beta).to(self.weight.dtype)
        x = x + self.pre_context(x.mean((2, 3), keepdim=True))
        switch = self.switch(local_mean(x, self.stride))
        near = F.conv2d(x, weight, None, *geometry)
        far = F.conv2d(x, weight + self.weight_diff, None, *dilated(geometry))
        y = switch * near + (1 - switch) * far
        y = y + self.post_context(y.mean((2, 3), keepdim=True))
        for module in self._tail():
            y = module(y)
        return y

    def _with_ops(self, x: Tensor) -> Tensor | None:
        convs: list[Any] = [self.pre_context, self.switch, self.post_context]
        if not all(is_centred(conv, size=1) for conv in convs):
            return None
        near = standardize(self.weight, self.weight_gamma, self.weight_beta).to(self.weight.dtype)
        pointwise = [Pointwise(conv.weight, conv.bias) for conv in convs]
        weights = Atrous(near, near + self.weight_diff, *pointwise)
        geometry = Geometry(self.stride, self.padding, self.dilation, self.groups)
        tail = tail_of(self._tail())
        return tail.finish(SwitchableAtrous(x, weights, geometry, tail.norm, tail.activation).run())

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """A plain conv's weight keeps its function: γ and β undo its standardisation."""
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None and f"{prefix}weight_gamma" not in state_dict:
            var, mean = torch.var_mean(weight.float(), (1, 2, 3), keepdim=True)
            state_dict[f"{prefix}weight_gamma"] = (var + 1e-5).sqrt()
            state_dict[f"{prefix}weight_beta"] = mean
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _constant_conv(in_channels: int, out_channels: int, bias: float) -> nn.Conv2d:
    conv: Any = nn.Conv2d(in_channels, out_channels, 1)
    nn.init.zeros_(conv.weight)
    nn.init.constant_(conv.bias, bias)
    return conv


class SAConv2d(SAC):
    """SAC with BN and an activation, in the argument order of the YOLO forks."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int | None = None,
        groups: int = 1,
        dilation: int = 1,
        activation: bool | nn.Module | None = True,
        bias: bool = True,
    ) -> None:
        padding = dilation * (kernel_size // 2) if padding is None else padding
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        self.bn = nn.BatchNorm2d(out_channels)
        self.act = make_activation(activation)

    def _tail(self) -> list[nn.Module]:
        return [self.bn, self.act]
