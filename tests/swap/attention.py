"""Blocks that papers paste into a detector, written from their formulas in their usual manner."""

import torch
import torch.nn.functional as F
from torch import nn

from bench.pasted import Coordinate, EfficientChannel
from tests.swap.host import Unit


class CoordinateByMeans(nn.Module):
    """The same with the strips along the width, and its layers in another order."""

    def __init__(self, channels, hidden):
        super().__init__()
        self.to_columns = nn.Conv2d(hidden, channels, 1, bias=False)
        self.to_rows = nn.Conv2d(hidden, channels, 1, bias=False)
        self.squeeze = Unit(channels, hidden)

    def forward(self, x):
        rows = torch.mean(x, dim=3, keepdim=True).permute(0, 1, 3, 2)
        hidden = self.squeeze(torch.cat((rows, torch.mean(x, dim=2, keepdim=True)), 3))
        rows, columns = hidden.split([x.shape[2], x.shape[3]], 3)
        row_gates = torch.sigmoid(self.to_rows(rows.permute(0, 1, 3, 2)))
        return x * row_gates.expand_as(x) * torch.sigmoid(self.to_columns(columns)).expand_as(x)


class EfficientChannelByViews(EfficientChannel):
    def forward(self, x):
        logits = self.conv(x.mean((2, 3)).view(x.shape[0], 1, -1))
        return x * logits.sigmoid().view(x.shape[0], -1, 1, 1)


class MultiScale(nn.Module):
    """EMA: in groups of channels, two branches weigh each other's pixels."""

    def __init__(self, channels, groups=4):
        super().__init__()
        self.groups = groups
        width = channels // groups
        self.norm = nn.GroupNorm(width, width)
        self.narrow = nn.Conv2d(width, width, 1)
        self.wide = nn.Conv2d(width, width, 3, padding=1)
        self.softmax = nn.Softmax(-1)

    def forward(self, x):
        batch, channels, height, width = x.size()
        count = batch * self.groups
        x = x.reshape(count, -1, height, width)
        strips = torch.cat([x.mean(3, True), x.mean(2, True).transpose(2, 3)], dim=2)
        rows, columns = torch.split(self.narrow(strips), [height, width], dim=2)
        first = self.norm(x * rows.sigmoid() * columns.transpose(2, 3).sigmoid())
        second = self.wide(x)
        logits = 0
        for query, keys in ((first, second), (second, first)):
            shares = self.softmax(query.mean((2, 3)).unsqueeze(1))
            logits = logits + torch.matmul(shares, keys.reshape(count, channels // self.groups, -1))
        gated = x * logits.reshape(count, 1, height, width).sigmoid()
        return gated.reshape(batch, channels, height, width)


class DynamicSample(nn.Module):
    """DySample: upsamples at learnt offsets, from a grid that it builds on the host."""

    def __init__(self, channels):
        super().__init__()
        self.offsets = nn.Conv2d(channels, 8, 1)

    def forward(self, x):
        batch, _, height, width = x.shape
        offsets = self.offsets(x).view(batch, 2, -1, height, width) * 0.25
        centres = torch.meshgrid(
            [torch.arange(width) + 0.5, torch.arange(height) + 0.5], indexing="xy"
        )
        grid = torch.stack(centres).unsqueeze(1).type(x.dtype).to(x.device)
        size = torch.tensor([width, height], dtype=x.dtype, device=x.device).view(2, 1, 1, 1)
        points = (2 * (grid + offsets) / size - 1).view(batch, -1, height, width)
        points = F.pixel_shuffle(points, 2).permute(0, 2, 3, 1).contiguous()
        return F.grid_sample(x, points, align_corners=False, padding_mode="border")


class ShuffledGhost(nn.Module):
    """GSConv: a conv and a depthwise conv of it, with their channels dealt out."""

    def __init__(self, channels):
        super().__init__()
        self.dense = Unit(channels, channels // 2)
        self.cheap = nn.Conv2d(channels // 2, channels // 2, 5, padding=2, groups=channels // 2)

    def forward(self, x):
        y = self.dense(x)
        y = torch.cat((y, self.cheap(y)), 1)
        batch, channels, height, width = y.data.size()
        y = y.reshape(batch * channels // 2, 2, height * width).permute(1, 0, 2)
        y = y.reshape(2, -1, channels // 2, height, width)
        return torch.cat((y[0], y[1]), 1)


class SelfAttention(nn.Module):
    """With keys half as deep as its values."""

    def __init__(self, channels):
        super().__init__()
        self.depths = [channels // 4, channels // 4, channels // 2]
        self.project = Unit(channels, 2 * channels)

    def forward(self, x):
        batch, _, height, width = x.shape
        q, k, v = self.project(x).view(batch, 2, -1, height * width).split(self.depths, dim=2)
        weights = (q.transpose(-2, -1) @ k * 0.3).softmax(dim=-1)
        return (v @ weights.transpose(-2, -1)).view(x.shape)


class ScaledQueries(nn.Module):
    """It scales q before the product, and adds a conv of v."""

    def __init__(self, channels):
        super().__init__()
        self.depths = [channels // 4, channels // 4, channels // 2]
        self.project = Unit(channels, 2 * channels)
        self.local = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)

    def forward(self, x):
        batch, _, height, width = x.shape
        q, k, v = self.project(x).view(batch, 2, -1, height * width).split(self.depths, dim=2)
        weights = ((q / 3).transpose(-2, -1) @ k).softmax(dim=-1)
        mixed = (v @ weights.transpose(-2, -1)).view(x.shape)
        return mixed + self.local(v.reshape(x.shape))


BLOCKS = (
    Coordinate,
    EfficientChannel,
    MultiScale,
    DynamicSample,
    ShuffledGhost,
    SelfAttention,
    ScaledQueries,
)
