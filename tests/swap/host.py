"""A small detector in the hosts' convention, with class and attribute names of its own."""

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bench.pasted import Unit


class Skip(nn.Module):
    def __init__(self, width, skip=True):
        super().__init__()
        self.first, self.second, self.skip = Unit(width, width), Unit(width, width, 3), skip

    def forward(self, x):
        y = self.second(self.first(x))
        if self.skip:
            y += x
        return y


class Stage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.left, self.right, self.out = Unit(inputs, 8), Unit(inputs, 12), Unit(20, outputs)
        self.body = nn.Sequential(Skip(8), Skip(8, skip=False))

    def forward(self, x):
        side = self.right(x)  # computed first, joined last
        return self.out(torch.cat([self.body(self.left(x)), side], dim=1))


class Pooling(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.narrow, self.pool, self.widen = Unit(width, 8), nn.MaxPool2d(5, 1, 2), Unit(24, width)

    def forward(self, x):
        x = self.narrow(x)
        once = self.pool(x)
        return self.widen(torch.cat((x, once, self.pool(once)), 1))


class Branchy(nn.Module):
    """A RepConv."""

    def __init__(self, width):
        super().__init__()
        self.same = nn.BatchNorm2d(width)
        self.wide, self.narrow = (
            nn.Sequential(nn.Conv2d(width, width, k, 1, k // 2, groups=2), nn.BatchNorm2d(width))
            for k in (3, 1)
        )
        self.gate = nn.LeakyReLU(0.1)

    def forward(self, x):
        return self.gate(self.wide(x) + self.narrow(x) + self.same(x))


class Join(nn.Module):
    axis = 1

    def forward(self, maps):
        return torch.cat(maps, self.axis)


class Stranger(nn.Module):
    """Unknown to us, and unable to take a channels-last map."""

    def __init__(self, width):
        super().__init__()
        self.inner = Unit(width, width)

    def forward(self, x):
        return self.inner(x) * x.view(len(x), -1).mean(1).view(-1, 1, 1, 1).tanh()


class Boxes(nn.Module):
    offset = 0.5

    def __init__(self, widths):
        super().__init__()
        self.m = nn.ModuleList(nn.Conv2d(width, 2 * 7, 1) for width in widths)
        self.register_buffer("anchors", torch.tensor([[[1.0, 2], [3, 2]], [[2, 4], [5, 3]]]))
        self.stride = torch.tensor([4.0, 8.0])
        self.cells = [torch.empty(0, 0, 2)] * 2

    def forward(self, maps):
        rows = []
        for i, conv in enumerate(self.m):
            n, _, h, w = maps[i].shape
            maps[i] = conv(maps[i]).view(n, 2, 7, h, w).movedim(2, -1).contiguous()
            if not self.training:
                if self.cells[i].shape[:2] != maps[i].shape[2:4]:
                    self.cells[i] = torch.stack(
                        torch.meshgrid(torch.arange(w), torch.arange(h), indexing="xy"), 2
                    )
                rows.append(self.decode(maps[i].sigmoid(), i).view(n, -1, 7))
        return maps if self.training else (torch.cat(rows, 1), maps)

    def decode(self, t, i):
        centre = (t[..., :2] * 2 - self.offset + self.cells[i]) * self.stride[i]
        size = 4 * t[..., 2:4] * t[..., 2:4] * (self.anchors[i] * self.stride[i]).view(2, 1, 1, 2)
        return torch.cat([centre, size, t[..., 4:]], -1).to(t.dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        rows = [
            (-1, Unit(3, 8, 3, 2)),
            (-1, Unit(8, 16, 3, 2, gate=nn.Mish())),
            (-1, Stage(16, 16)),
            (-1, Stranger(16)),
            (-1, Unit(16, 24, 3, 2)),
            (-1, Pooling(24)),
            (-1, nn.Upsample(scale_factor=2)),
            ([-1, 3], Join()),
            (-1, Stage(40, 16)),
            (-4, Branchy(24)),
            ([8, -1], Boxes([16, 24])),
        ]
        for index, (sources, layer) in enumerate(rows):
            layer.i, layer.f = index, sources
        self.model = nn.Sequential(*(layer for _, layer in rows))

    def forward(self, x, flipped=False):
        return self._forward_once(x.flip(3) if flipped else x, False)

    def _forward_once(self, x, stop_early=False):
        seen = []
        for layer in self.model[:2] if stop_early else self.model:
            if seen:
                x = [seen[i] for i in layer.f] if isinstance(layer.f, list) else seen[layer.f]
            seen.append(layer(x))
        return seen[-1]

    def fuse(self):
        for unit in [module for module in self.modules() if isinstance(module, Unit)]:
            unit.filter = fuse_conv_bn_eval(unit.filter, unit.norm)
            del unit.norm
            unit.forward = unit.forward_folded
        return self
