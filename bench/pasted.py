"""Blocks in plain PyTorch, as users paste them into their projects. The tests share them."""

import torch
import torch.nn.functional as F
from torch import nn


class Unit(nn.Module):
    def __init__(self, inputs, outputs, size=1, stride=1, gate=None):
        super().__init__()
        self.filter = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs, eps=1e-3)
        self.gate = gate or nn.SiLU(inplace=True)

    def forward(self, x):
        return self.gate(self.norm(self.filter(x)))

    def forward_folded(self, x):
        return self.gate(self.filter(x))


class ChannelHalf(nn.Module):
    """Returns the gate."""

    def __init__(self, width, hidden, act, maximum):
        super().__init__()
        self.f1 = nn.Conv2d(width, hidden, 1, bias=False)
        self.act = act
        self.f2 = nn.Conv2d(hidden, width, 1, bias=False)
        self.maximum = maximum

    def forward(self, x):
        pools = F.adaptive_avg_pool2d(x, 1), self.maximum(x)
        return torch.sigmoid(sum(self.f2(self.act(self.f1(pool))) for pool in pools))


class SpatialHalf(nn.Module):
    def __init__(self, size=7, bias=False, max_first=False, use_amax=False, norm=None):
        super().__init__()
        self.conv = nn.Conv2d(2, 1, size, padding=size // 2, bias=bias)
        self.norm = norm or nn.Identity()
        self.max_first = max_first
        self.use_amax = use_amax

    def forward(self, x):
        maximum = x.amax(1) if self.use_amax else torch.max(x, 1)[0]
        planes = [maximum, x.mean(1)] if self.max_first else [x.mean(1), maximum]
        return self.norm(self.conv(torch.stack(planes, 1))).sigmoid()


class ForkCBAM(nn.Module):
    def __init__(self, width, act=None, maximum=None, **spatial):
        super().__init__()
        hidden = max(width // 16, 4)
        self.channel_attention = ChannelHalf(
            width, hidden, act or nn.ReLU(), maximum or nn.AdaptiveMaxPool2d(1)
        )
        self.spatial_attention = SpatialHalf(**spatial)

    def forward(self, x):
        x = self.channel_attention(x) * x
        return self.spatial_attention(x) * x


class CrissCross(nn.Module):
    """With batched matmuls over permuted copies, as it is usually pasted."""

    def __init__(self, width, rounds=1, masked=True, on_gpu=False):
        super().__init__()
        self.query_conv, self.key_conv = (nn.Conv2d(width, width // 8, 1) for _ in range(2))
        self.value_conv = nn.Conv2d(width, width, 1)
        self.gamma = nn.Parameter(torch.zeros(1))
        self.rounds = rounds
        self.masked = masked
        self.on_gpu = on_gpu

    def attend(self, x):
        n, _, h, w = x.shape
        maps = self.query_conv(x), self.key_conv(x), self.value_conv(x)
        columns = [m.permute(0, 3, 2, 1).reshape(n * w, h, -1) for m in maps]
        rows = [m.permute(0, 2, 3, 1).reshape(n * h, w, -1) for m in maps]
        down, across = (torch.bmm(q, k.transpose(1, 2)) for q, k, _ in (columns, rows))
        if self.masked:
            infinity = torch.tensor(float("inf"))
            down = down - torch.diag((infinity.cuda() if self.on_gpu else infinity).repeat(h)).to(
                down.dtype
            )
        both = torch.cat(
            [down.view(n, w, h, h).transpose(1, 2), across.view(n, h, w, w)], 3
        ).softmax(3)
        from_column = torch.bmm(both[..., :h].transpose(1, 2).reshape(n * w, h, h), columns[2])
        from_row = torch.bmm(both[..., h:].reshape(n * h, w, w), rows[2])
        out = from_column.view(n, w, h, -1).transpose(1, 2) + from_row.view(n, h, w, -1)
        return x + self.gamma * out.permute(0, 3, 1, 2)

    def forward(self, x):
        for _ in range(self.rounds):
            x = self.attend(x)
        return x


class Switchable(nn.Conv2d):
    """mmcv's form, or with `finish` the forks'. It changes its own dilation on the way."""

    def __init__(self, inputs, outputs, stride=1, finish=False, rate=3):
        super().__init__(inputs, outputs, 3, stride, 1)
        self.register_buffer("weight_gamma", torch.ones(outputs, 1, 1, 1))
        self.register_buffer("weight_beta", torch.zeros(outputs, 1, 1, 1))
        self.weight_diff = nn.Parameter(torch.zeros_like(self.weight))
        self.rate = rate
        self.switch = nn.Conv2d(inputs, 1, 1, stride)
        self.pre_context = nn.Conv2d(inputs, inputs, 1)
        self.post_context = nn.Conv2d(outputs, outputs, 1)
        self.bn, self.act = (
            (nn.BatchNorm2d(outputs), nn.SiLU()) if finish else (nn.Identity(), nn.Identity())
        )

    def forward(self, x):
        x = x + self.pre_context(F.adaptive_avg_pool2d(x, 1)).expand_as(x)
        switch = self.switch(F.avg_pool2d(F.pad(x, (2, 2, 2, 2), mode="reflect"), 5, 1))
        centred = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        spread = torch.sqrt(centred.flatten(1).var(1) + 1e-5).view(-1, 1, 1, 1)
        weight = self.weight_gamma * centred / spread + self.weight_beta
        near = self._conv_forward(x, weight, None)
        self.padding = self.dilation = (self.rate, self.rate)
        far = self._conv_forward(x, weight + self.weight_diff, None)
        self.padding = self.dilation = (1, 1)
        y = switch * near + (1 - switch) * far
        return self.act(self.bn(y + self.post_context(F.adaptive_avg_pool2d(y, 1))))


class Ghost(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.primary = Unit(inputs, outputs // 2)
        self.cheap = Unit(outputs // 2, outputs // 2)
        self.cheap.filter = nn.Conv2d(
            outputs // 2, outputs // 2, 5, 1, 2, groups=outputs // 2, bias=False
        )

    def forward(self, x):
        y = self.primary(x)
        return torch.cat((y, self.cheap(y)), 1)


class NormAttention(nn.Module):
    def __init__(self, width, detached=True):
        super().__init__()
        self.bn2 = nn.BatchNorm2d(width)
        self.detached = detached

    def forward(self, x):
        sizes = (self.bn2.weight.data if self.detached else self.bn2.weight).abs()
        weighted = (sizes / sizes.sum()) * self.bn2(x).permute(0, 2, 3, 1).contiguous()
        return weighted.permute(0, 3, 1, 2).contiguous().sigmoid() * x


class Energy(nn.Module):
    """SimAM."""

    def __init__(self, e_lambda=1e-4, lost=1):
        super().__init__()
        self.squash = nn.Sigmoid()
        self.e_lambda = e_lambda
        self.lost = lost

    def forward(self, x):
        *_, rows, columns = x.size()
        spread = (x - x.mean([2, 3], keepdim=True)).pow(2)
        variance = spread.sum([2, 3], keepdim=True) / (rows * columns - self.lost)
        return x * self.squash(spread / (4 * (variance + self.e_lambda)) + 0.5)


class Codebook(nn.Module):
    """EVC's encoding as it is published, through tensors of pixels × codewords × channels."""

    def __init__(self, width, codes=64, power=2):
        super().__init__()
        self.codewords = nn.Parameter(torch.randn(codes, width) * (codes * width) ** -0.5)
        self.scale = nn.Parameter(-torch.rand(codes))
        self.power = power

    def forward(self, x):
        pixels = x.flatten(2).mT.contiguous()[:, :, None]
        weights = (self.scale * (pixels - self.codewords).pow(self.power).sum(3)).softmax(2)
        return (weights[..., None] * (pixels - self.codewords)).sum(1)


class HardSwish(nn.Module):
    def __init__(self):
        super().__init__()
        self.clip = nn.ReLU6(inplace=True)

    def forward(self, x):
        return x * (self.clip(x + 3) / 6)


class Coordinate(nn.Module):
    """One gate for each row of a channel, and one for each column."""

    def __init__(self, channels, hidden=8, act=None, norm=True, bias=True):
        super().__init__()
        self.pool_h = nn.AdaptiveAvgPool2d((None, 1))
        self.pool_w = nn.AdaptiveAvgPool2d((1, None))
        self.conv1 = nn.Conv2d(channels, hidden, 1, bias=bias)
        self.bn1 = nn.BatchNorm2d(hidden) if norm else nn.Identity()
        self.act = act or HardSwish()
        self.conv_h = nn.Conv2d(hidden, channels, 1, bias=bias)
        self.conv_w = nn.Conv2d(hidden, channels, 1, bias=bias)

    def forward(self, x):
        _, _, height, width = x.size()
        strips = torch.cat([self.pool_h(x), self.pool_w(x).permute(0, 1, 3, 2)], dim=2)
        hidden = self.act(self.bn1(self.conv1(strips)))
        rows, columns = torch.split(hidden, [height, width], dim=2)
        columns = self.conv_w(columns.permute(0, 1, 3, 2)).sigmoid()
        return x * columns * self.conv_h(rows).sigmoid()


class EfficientChannel(nn.Module):
    """ECA: a 1-D conv along the channels' means."""

    def __init__(self, channels, size=3, gate=None, bias=False, **options):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.conv = nn.Conv1d(1, 1, size, **{"padding": size // 2} | options, bias=bias)
        self.gate = gate or nn.Sigmoid()

    def forward(self, x):
        means = self.pool(x).squeeze(-1).transpose(-1, -2)
        return x * self.gate(self.conv(means).transpose(-1, -2).unsqueeze(-1)).expand_as(x)
