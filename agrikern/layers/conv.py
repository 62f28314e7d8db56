"""Conv-BN-activation, and RepConv."""

from typing import Any

import torch
from torch import Tensor, nn

from agrikern.layers.base import Layer
from agrikern.layers.stock import geometry_of, tail_of
from agrikern.ops import depthwise_bn_act
from agrikern.ops.conv.arguments import Geometry
from agrikern.program.folding import LinearConv, fold_norm, identity_like, merge_branches

Size = int | tuple[int, int] | list[int]


def make_activation(activation: bool | nn.Module | None) -> nn.Module:
    """The hosts' rule: True is SiLU, a module is itself, and False or None is no activation."""
    if isinstance(activation, nn.Module):
        return activation
    if activation not in (True, False, None):
        raise ValueError(f"activation must be True, False or a module, got {activation!r}")
    return nn.SiLU() if activation else nn.Identity()


def _folded(conv: Any, bn: Any) -> LinearConv:
    geometry = Geometry.of(conv.stride, conv.padding, conv.dilation, conv.groups)
    return fold_norm(LinearConv(conv.weight, conv.bias, geometry), bn)


def _as_module(folded: Any, like: Any) -> nn.Conv2d:
    stride, padding, dilation, groups = folded.geometry
    out_channels, group_width, height, width = folded.weight.shape
    conv = nn.Conv2d(
        in_channels=group_width * groups,
        out_channels=out_channels,
        kernel_size=(height, width),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        padding_mode=like.padding_mode,
        device="meta",
    )
    conv.weight = nn.Parameter(folded.weight.to(like.weight.dtype))
    conv.bias = nn.Parameter(folded.bias.to(like.weight.dtype))
    return conv


class Conv(Layer):
    """act(bn(conv(x))). Without `padding`, it keeps the size at stride 1."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        padding: Size | None = None,
        groups: int = 1,
        dilation: int = 1,
        activation: bool | nn.Module | None = True,
    ) -> None:
        super().__init__()
        kernel: Any = (kernel_size,) * 2 if isinstance(kernel_size, int) else tuple(kernel_size)
        if padding is None:
            padding = [(dilation * (k - 1) + 1) // 2 for k in kernel]
        options: Any = {
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
        }
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, bias=False, **options)
        self.bn: nn.Module = nn.BatchNorm2d(out_channels)
        self.act = make_activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def _with_ops(self, x: Tensor) -> Tensor | None:
        conv = self.conv
        geometry = geometry_of(conv)
        if geometry is None or not geometry.is_depthwise(conv.weight):
            return None
        tail = tail_of([self.bn, self.act])
        y = depthwise_bn_act(
            x, conv.weight, conv.bias, tail.norm, tail.activation, stride=geometry.stride[0]
        )
        return tail.finish(y)

    @torch.no_grad()
    def fuse(self) -> None:
        """Folds the running statistics into the conv, as the hosts' `fuse()` does."""
        if not isinstance(self.bn, nn.Identity):
            self.conv = _as_module(_folded(self.conv, self.bn), like=self.conv)
            self.bn = nn.Identity()


class SimConv(Conv):
    """A Conv with ReLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, None, groups, 1, nn.ReLU())


class RepConv(Layer):
    """act(BN(3×3 x) + BN(1×1 x) + BN(x)), or one 3×3 conv once deployed.

    The last branch exists only where the input has the shape of the output.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        padding: int | None = None,
        groups: int = 1,
        activation: bool | nn.Module | None = True,
        deploy: bool = False,
    ) -> None:
        super().__init__()
        if kernel_size != 3 or padding not in (None, 1):
            raise ValueError(
                f"RepConv needs kernel_size 3 and padding 1, got {kernel_size} and {padding}"
            )

        def conv(size: int, bias: bool) -> nn.Conv2d:
            return nn.Conv2d(in_channels, out_channels, size, stride, size // 2, 1, groups, bias)

        self.act = make_activation(activation)
        if deploy:
            self.rbr_reparam = conv(3, bias=True)
            return
        if in_channels == out_channels and stride == 1:
            self.rbr_identity = nn.BatchNorm2d(in_channels)
        self.rbr_dense = nn.Sequential(conv(3, bias=False), nn.BatchNorm2d(out_channels))
        self.rbr_1x1 = nn.Sequential(conv(1, bias=False), nn.BatchNorm2d(out_channels))

    def _branches(self) -> dict[str, Any]:
        return {name: child for name, child in self._modules.items() if name.startswith("rbr_")}

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self._branches().values())
        return self.act(sum(others, first))

    @torch.no_grad()
    def fuse(self) -> None:
        """Merges the branches into the deployed form."""
        branches = self._branches()
        if "rbr_reparam" in branches:
            return
        convs: list[Any] = [_folded(*branches[name]) for name in ("rbr_dense", "rbr_1x1")]
        if "rbr_identity" in branches:
            identity: Any = identity_like(convs[0])
            convs.append(fold_norm(identity, branches["rbr_identity"]))
        self.rbr_reparam = _as_module(merge_branches(convs), like=branches["rbr_dense"][0])
        for name in branches:
            delattr(self, name)
