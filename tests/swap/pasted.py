"""Attention, BiFPN and SAC blocks in the layouts and spellings that users' projects hold."""

import torch
import torch.nn.functional as F
from torch import nn

from bench.pasted import ChannelHalf, CrissCross, ForkCBAM, Ghost, SpatialHalf, Switchable, Unit  # noqa: F401


def global_amax(x):
    return x.amax((2, 3), keepdim=True)


class LinearCBAM(nn.Module):
    """The paper's own layout with its defaults, and YOLOAir's with a LeakyReLU."""

    def __init__(self, width, act, **spatial):
        super().__init__()
        self.mlp = nn.Sequential(nn.Flatten(), nn.Linear(width, 5), act, nn.Linear(5, width))
        self.pixels = SpatialHalf(**spatial)

    def forward(self, x):
        size = x.size(2), x.size(3)
        logits = self.mlp(F.avg_pool2d(x, size, stride=size)) + self.mlp(
            F.max_pool2d(x, size, stride=size)
        )
        x = x * logits.sigmoid().unsqueeze(2).unsqueeze(3).expand_as(x)
        return x * self.pixels(x)


class MeanGate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width, 1)

    def forward(self, x):
        return x * self.fc(self.pool(x)).sigmoid()


class PixelGate(SpatialHalf):
    def forward(self, x):
        return x * super().forward(x)


class MeanOnlyCBAM(nn.Module):
    """ultralytics' layout: no maximum and no bottleneck, and children that return gated maps."""

    def __init__(self, width):
        super().__init__()
        self.channels, self.pixels = MeanGate(width), PixelGate(3)

    def forward(self, x):
        return self.pixels(self.channels(x))


class Squeeze(nn.Module):
    def __init__(self, width, gate, bias=False):
        super().__init__()
        self.fc = nn.Sequential(
            nn.Linear(width, 4, bias), nn.ReLU(inplace=True), nn.Linear(4, width, bias)
        )
        self.gate = gate

    def forward(self, x):
        n, c, _, _ = x.size()
        return x * self.gate(self.fc(F.adaptive_avg_pool2d(x, 1).view(n, c))).view(n, c, 1, 1)


def mobile_sigmoid(x):
    return F.relu6(x + 3) / 6


SHARES = {
    "linear": lambda w, eps: w / (torch.sum(w, dim=0) + eps),
    "relu": lambda w, eps: F.relu(w) / (F.relu(w).sum() + eps),
    "silu": lambda w, eps: w / ((w * torch.sigmoid(w)).sum() + eps),
    "softmax": lambda w, eps: torch.softmax(w, 0),
    "clamped": lambda w, eps: w.clamp(min=-50) / (w.sum() + eps),
}


class Fusion(nn.Module):
    def __init__(self, count, shares="linear", act=None, tail=None, concat=False, epsilon=1e-4):
        super().__init__()
        self.w, self.epsilon, self.concat = nn.Parameter(torch.ones(count)), epsilon, concat
        self.shares, self.act, self.conv = (
            SHARES[shares],
            act or nn.Identity(),
            tail or nn.Identity(),
        )

    def forward(self, maps):
        shares = self.shares(self.w, self.epsilon)
        terms = [shares[i] * x for i, x in enumerate(maps)]
        return self.conv(
            self.act(torch.cat(terms, 1) if self.concat else torch.stack(terms).sum(0))
        )


class TwoOrThree(nn.Module):
    """Keeps a vector for each number of inputs."""

    def __init__(self, width):
        super().__init__()
        self.two, self.three = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))
        self.conv = Unit(width, width)

    def forward(self, maps):
        shares = SHARES["linear"](self.two if len(maps) == 2 else self.three, 1e-4)
        return self.conv(F.relu(sum(share * x for share, x in zip(shares, maps, strict=True))))
