"""Seeded random blocks, with in-place ops and outside state, behave as they do unaccelerated."""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import agrikern
from tests.support import channels_last, error, kernels_run, randomized

WIDTH = 8
MAPS = ("x", "a", "b")
EXPRESSIONS = (
    "self.unit({p})",
    "self.act(self.bn(self.conv({p})))",
    "self.conv({p})",
    "self.depthwise({p})",
    "self.bn({p})",
    "self.act({p})",
    "self.relu_({p})",
    "F.silu({p}, inplace=True)",
    "F.relu({p})",
    "self.skip({p})",
    "self.drop({p})",
    "self.pool({p})",
    "{p}",
    "{p} + {q}",
    "{p} + self.conv({q})",
    "{p}.add_({q})",
    "{p} * {q}.sigmoid()",
    "{p} * self.gain",
    "{p} * SETTINGS.scale",
    "{p}.contiguous()",
    "{p}.detach()",
    "self.mix(torch.cat([{p}, {q}], 1))",
    "self.mix(torch.cat(({p}, self.pool({p})), dim=1))",
    "torch.cat([{p}.chunk(2, 1)[1], {q}.chunk(2, 1)[0]], 1)",
    "self.up(self.down({p}))",
    "{p} * torch.sigmoid({p})",
    "{p} * F.relu6({p} + 3) / 6",
    "F.hardswish({p}, inplace=True)",
    "F.dropout2d({p}, 0.2, self.training)",
    "F.conv2d({p}, self.conv.weight, padding=1)",
    "F.conv2d({p}, self.conv.weight * 2, padding=1)",
    "F.interpolate({p}[:, :, ::2], size={q}.shape[2:])",
    "{p}[:, :WIDTH]",
    "{p}.flatten(2).view_as({q})",
    "{p}.to({q}.dtype)",
    "{p} - {q}.mean((2, 3), keepdim=True)",
    "{p} + torch.arange({q}.size(3), device={q}.device) / {p}.shape[2]",
    "{p} * {q}.max(1, keepdim=True)[0].tanh()",
    "shuffled({p})",
    "attended({p}, {q})",
)
CONDITIONS = (
    "self.flag",
    "self.numpy_flag",
    "self.options['on']",
    "self.config.on",
    "self.drop.p > 0",
    "self.training",
    "SETTINGS.on",
    "SWITCH",
    "LISTED[0]",
    "closed()",
    "np.random.rand() < 0.5",
    "random.random() < 0.5",
    "{p}.shape[2] > 4",
    "torch.is_grad_enabled()",
)
EFFECTS = (
    "{p} += {q}",
    "{p}.mul_(0.5)",
    "{p}[:, :4].mul_(0.5)",
    "{p}[:, :4] = {q}[:, 4:]",
    "{p} *= self.gain",
    "self.seen = {p}.detach().clone()",
    "self.count += 1",
    "LOG.append(len(LOG))",
)


class Base(nn.Module):
    def __init__(self, flag):
        super().__init__()
        self.unit = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.BatchNorm2d(WIDTH), nn.SiLU(True))
        self.conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False)
        self.depthwise = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.mix = nn.Conv2d(2 * WIDTH, WIDTH, 1)
        self.bn = nn.BatchNorm2d(WIDTH)
        self.act = nn.SiLU()
        self.relu_ = nn.LeakyReLU(0.1, inplace=True)
        self.skip = nn.Identity()
        self.drop = nn.Dropout2d(0.0)  # a mask of single values would depend on the layout
        self.pool = nn.MaxPool2d(3, 1, 1)
        self.down = nn.MaxPool2d(2)
        self.up = nn.Upsample(scale_factor=2)
        self.gain = nn.Parameter(torch.ones(WIDTH, 1, 1))
        self.seen = torch.zeros(1)
        self.count = 0
        self.switch(flag)

    def switch(self, flag):
        self.flag = flag
        self.numpy_flag = np.bool_(flag)
        self.options = getattr(self, "options", {})
        self.options["on"] = flag
        self.config = getattr(self, "config", types.SimpleNamespace())
        self.config.on = flag
        self.drop.p = 0.25 * flag


def shuffled(x):
    batch, channels, height, width = x.shape
    x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2).contiguous()
    return x.view(batch, -1, height, width)


def attended(x, y):
    weights = (x.flatten(2).transpose(1, 2)[..., :4] @ y.flatten(2)[:, :4] * 0.1).softmax(dim=-1)
    return (y.flatten(2) @ weights.transpose(-2, -1)).reshape(x.shape)


def draw_source(rng):
    def draw(choices):
        return rng.choice(choices).format(p=rng.choice(MAPS), q=rng.choice(MAPS))

    def statement():
        is_effect = rng.random() < 0.15
        return draw(EFFECTS) if is_effect else f"{rng.choice(MAPS[1:])} = {draw(EXPRESSIONS)}"

    lines = ["a = self.conv(x)", "b = self.unit(x)"]
    for _ in range(rng.randint(1, 4)):
        is_conditional = rng.random() < 0.4
        lines.append(f"if {draw(CONDITIONS)}: {statement()}" if is_conditional else statement())
    lines.append(f"return {rng.choice(['a + b', 'self.mix(torch.cat([a, b], 1))'])}")
    return "\n    ".join(["def forward(self, x):", *lines])


def history(source, switch, seed):
    """All that a caller can see over several calls, between which the outside state changes."""
    flag = True
    world = {"torch": torch, "F": nn.functional, "np": np, "random": random, "LOG": []}
    world |= {"SETTINGS": types.SimpleNamespace(), "LISTED": [None], "closed": lambda: flag}
    world |= {"WIDTH": WIDTH, "shuffled": shuffled, "attended": attended}
    exec(source, world)
    cls = type("Drawn", (Base,), {"forward": world["forward"]})
    blocks = randomized(nn.Sequential(cls(True), cls(False)))
    for seed_generator in (torch.manual_seed, np.random.seed, random.seed):
        seed_generator(seed)

    seen = []
    steps = [
        (True, True, 6),
        (True, True, 6),
        (False, True, 4),
        (False, False, 4),
        (True, False, 6),
    ]
    for step, (flag, training, height) in enumerate(steps):
        world["SWITCH"] = world["LISTED"][0] = world["SETTINGS"].on = flag
        world["SETTINGS"].scale = 1 + flag
        blocks[0].switch(flag)
        model = blocks if step else switch(blocks)
        leaf = torch.randn(2, WIDTH, height, 4, requires_grad=training)
        x = (channels_last(leaf) if seed % 2 else leaf).clone()
        with torch.set_grad_enabled(training):
            y = model.train(training)(x)
        seen += [x, y, *(block.seen for block in blocks), blocks[0].bn.running_var.clone()]
        seen.append(torch.tensor([1.0, len(world["LOG"]), blocks[0].count]))
        if y.requires_grad:
            leaves = [leaf, *blocks.parameters()]
            try:
                grads = torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)
            except RuntimeError as failure:
                if "modified by an inplace operation" not in str(failure):
                    raise
                return seen
            seen.append(torch.cat([grad.flatten() for grad in grads]))
    return seen


@pytest.mark.parametrize("first_seed", range(0, 300, 25))
def test_random_blocks(first_seed):
    fused = 0
    for seed in range(first_seed, first_seed + 25):
        source = draw_source(random.Random(seed))
        expected = history(source, lambda model: model, seed)
        with kernels_run() as ran:
            results = history(source, agrikern.accelerate, seed)
        assert error(results[: len(expected)], expected) < 1e-4, source
        fused += bool(ran)
    assert fused >= 5
