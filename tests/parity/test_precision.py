import itertools
import os

import pytest
import torch

from agrikern.runtime.parity import full_precision
from tests.support import run_python

backends = torch.backends
LEAVES = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)
CHOICES = (
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.allow_tf32 = False",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
)


def behaviour():
    """What every setting reads as, now and as its parents change. This overwrites the parents."""

    def read():
        seen = [owner.fp32_precision for owner in (backends, backends.cudnn, *LEAVES)]
        try:
            return [*seen, torch.get_float32_matmul_precision()]
        except RuntimeError:
            return seen

    seen = [read()]
    for parent, value in itertools.product((backends, backends.cudnn), ("ieee", "tf32", "none")):
        parent.fp32_precision = value
        seen.append(read())
    return seen


def in_child(choices, checks):
    """PyTorch's initial settings cannot be written back, so each trial needs a process."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            exec("\n".join(choices))
            if checks:
                with full_precision():
                    assert not {leaf.fp32_precision for leaf in (LEAVES[0], *LEAVES[2:])} - {"ieee"}
            os.write(writer, repr(behaviour()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader) as pipe:
        return pipe.read()


def compare_every_pair_of_choices():
    for choices in itertools.combinations(CHOICES, 2):
        assert in_child(choices, checks=True) == in_child(choices, checks=False) != "", choices
    assert in_child((), checks=True) == in_child((), checks=False)


def test_settings_are_off_inside_and_inherit_as_before_afterwards():
    run_python("-c", "import tests.parity.test_precision as t; t.compare_every_pair_of_choices()")


@pytest.fixture
def tf32_matmuls():
    backends.cuda.matmul.allow_tf32 = True
    yield
    backends.cuda.matmul.allow_tf32 = False


@pytest.mark.usefixtures("tf32_matmuls")
def test_blocks_of_two_threads_may_end_in_either_order():
    first = full_precision()
    second = full_precision()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    during = backends.cuda.matmul.allow_tf32
    second.__exit__(None, None, None)
    assert not during
    assert backends.cuda.matmul.allow_tf32
