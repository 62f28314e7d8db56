"""Helpers that several test files share."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

from agrikern.ops.dispatch import record_choices
from agrikern.parity import rule
from agrikern.parity.case import randomize

ROOT = Path(__file__).parent.parent


def randomized(module):
    randomize(module, torch.Generator().manual_seed(0))
    return module


def error(result, expected):
    """The largest norm-wise error over the tensors of two results."""
    pairs = zip(rule.float_tensors(result), rule.float_tensors(expected), strict=True)
    with torch.no_grad():
        errors = [
            (a.double() - b.double()).norm() / b.double().norm().clamp(min=1e-30) for a, b in pairs
        ]
    return float(torch.stack([e.cpu() for e in errors]).max())


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@contextmanager
def kernels_run():
    """Collects the ops whose kernels run inside the block."""
    ran = []
    with record_choices() as choices:
        yield ran
    ran.extend(choice.op for choice in choices if choice.backend != "reference")


@contextmanager
def use_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_python(*arguments, timeout=1200, **environment):
    """Runs Python from the repository's root, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def spoil_kernel(monkeypatch, module, binder, spoil):
    """Kernels that `binder` gives from now on return `spoil(result, *arguments)`."""
    bind = getattr(module, binder)

    def spoiled(*specs, **options):
        kernel = bind(*specs, **options)
        return lambda *arguments: spoil(kernel(*arguments), *arguments)

    monkeypatch.setattr(module, binder, spoiled)
