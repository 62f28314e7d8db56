"""NAM, SimAM, BoTNet, HorNet and EVC in the layouts that users' projects hold."""

import torch
import torch.nn.functional as F
from torch import nn

from bench.pasted import Codebook, Energy, NormAttention, Unit  # noqa: F401


class Heads(nn.Module):
    """The forks' MHSA or, given a size, the usual port's."""

    def __init__(self, width, size=None, heads=4):
        super().__init__()
        self.heads, self.positions = heads, size is not None
        self.query, self.key, self.value = (nn.Conv2d(width, width, 1) for _ in range(3))
        if size:
            self.rel_h = nn.Parameter(torch.randn(1, heads, width // heads, 1, size[1]))
            self.rel_w = nn.Parameter(torch.randn(1, heads, width // heads, size[0], 1))

    def forward(self, x):
        n, width, _, _ = x.shape
        q, k, v = (
            f(x).view(n, self.heads, width // self.heads, -1)
            for f in (self.query, self.key, self.value)
        )
        logits = q.mT @ k
        if self.positions:
            logits = logits + (self.rel_h + self.rel_w).flatten(3).mT @ q
        return (v @ logits.softmax(-1).mT).view(x.shape)


class CroppedHeads(Heads):
    """The forks' MHSA with `pos_emb=True`, which crops its position term for a smaller map."""

    def forward(self, x):
        q, k, v = (
            f(x).flatten(2).unflatten(1, (self.heads, -1))
            for f in (self.query, self.key, self.value)
        )
        logits = q.mT @ k
        places = (self.rel_h + self.rel_w).flatten(3).mT @ q
        if places.shape != logits.shape:
            places = places[:, :, : logits.shape[2]]
        return (v @ (logits + places).softmax(-1).mT).view(x.shape)


class PaperHeads(nn.Module):
    """BoTNet's own attention, with its pixels × pixels bias written out."""

    def __init__(self, width, size, heads=4):
        super().__init__()
        self.heads, self.qkv = heads, nn.Conv2d(width, 3 * width, 1, bias=False)
        self.down, self.across = (
            nn.Parameter(torch.randn(2 * side - 1, width // heads)) for side in size
        )
        self.size = size

    def forward(self, x):
        q, k, v = self.qkv(x).flatten(2).unflatten(1, (3, self.heads, -1)).mT.unbind(1)
        height, width = self.size
        y, across = (
            torch.arange(height)[:, None].repeat(1, width).flatten(),
            torch.arange(width).repeat(height),
        )
        offsets = (
            self.down[y - y[:, None] + (height - 1)]
            + self.across[across - across[:, None] + (width - 1)]
        )
        logits = q @ k.mT + torch.einsum("bhid,ijd->bhij", q, offsets)
        return ((logits * q.shape[3] ** -0.5).softmax(3) @ v).mT.reshape(x.shape)


class Recursive(nn.Module):
    """gnconv."""

    def __init__(self, width, order=3, s=1.0):
        super().__init__()
        self.dims, self.scale = [width // 2**i for i in range(order)][::-1], s
        self.proj_in = nn.Conv2d(width, 2 * width, 1)
        self.dwconv = nn.Conv2d(sum(self.dims), sum(self.dims), 7, 1, 3, groups=sum(self.dims))
        self.proj_out = nn.Conv2d(width, width, 1)
        self.pws = nn.ModuleList(nn.Conv2d(d, 2 * d, 1) for d in self.dims[:-1])

    def forward(self, x):
        projected = self.proj_in(x)
        first, *gates = (self.dwconv(projected[:, self.dims[0] :]) * self.scale).split(self.dims, 1)
        y = projected[:, : self.dims[0]] * first
        for widen, gate in zip(self.pws, gates, strict=True):
            y = widen(y) * gate
        return self.proj_out(y)


class PlanarNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.bias, self.eps = (
            nn.Parameter(torch.ones(width)),
            nn.Parameter(torch.zeros(width)),
            1e-6,
        )

    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        x = centred / (centred.pow(2).mean(1, keepdim=True) + self.eps).sqrt()
        return x * self.weight.view(-1, 1, 1) + self.bias.view(-1, 1, 1)


class Hor(nn.Module):
    def __init__(self, width, act=None, **options):
        super().__init__()
        self.norm1, self.gnconv, self.norm2 = (
            PlanarNorm(width),
            Recursive(width, **options),
            nn.LayerNorm(width, 1e-6),
        )
        self.pwconv1, self.act = nn.Linear(width, 4 * width), act or nn.GELU()
        self.pwconv2 = nn.Linear(4 * width, width)
        self.gamma1, self.gamma2 = (nn.Parameter(torch.full((width,), 1e-6)) for _ in range(2))

    def forward(self, x):
        x = x + self.gamma1.view(-1, 1, 1) * self.gnconv(self.norm1(x))
        mixed = self.pwconv2(self.act(self.pwconv1(self.norm2(x.movedim(1, 3)))))
        return x + (self.gamma2 * mixed).movedim(3, 1)


class Center(nn.Module):
    """EVC's LVC branch in the YOLO forks' layout, built of the host's conv blocks."""

    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            Unit(width, width // 4, gate=nn.ReLU()),
            Unit(width // 4, width // 4, 3, gate=nn.ReLU()),
            Unit(width // 4, width, gate=nn.Identity()),
        )
        self.side = Unit(width, width, gate=nn.Identity())
        self.LVC = nn.Sequential(
            Unit(width, width, gate=nn.ReLU()), Codebook(width, 9), nn.BatchNorm1d(9), nn.ReLU(True)
        )
        self.fc = nn.Sequential(nn.Linear(width, width), nn.Sigmoid())

    def forward(self, x):
        u = F.relu(self.body(x) + self.side(x))
        return F.relu(u + u * self.fc(self.LVC(u).mean(1)).view(*u.shape[:2], 1, 1))


class Light(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.dw = nn.Sequential(Unit(width, width), Unit(width, width))
        self.dw[0].filter = nn.Conv2d(width, width, 1, groups=width, bias=False)
        self.linear = nn.Linear(width, width)
        self.norm1, self.norm2 = nn.GroupNorm(1, width), nn.GroupNorm(1, width)
        self.mlp = nn.Sequential(
            nn.Conv2d(width, 4 * width, 1),
            nn.GELU(),
            nn.Dropout(0.0),
            nn.Conv2d(4 * width, width, 1),
        )
        self.first, self.second = (nn.Parameter(torch.full((width,), 1e-5)) for _ in range(2))

    def forward(self, x):
        x = x + self.first[:, None, None] * self.dw(self.norm1(x))
        return x + self.second[:, None, None] * self.mlp(self.norm2(x))
