from types import SimpleNamespace

import pytest
import torch

from agrikern import ops, use_backend
from agrikern.ops.dispatch import OPS
from agrikern.parity import first_use
from agrikern.parity.case import Call, Case


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(first_use, "_faults", {})


def test_its_backward_stays_on_its_own_thread_with_tf32_off():
    seen = set()

    def call(_, x):
        seen.add(
            (
                torch.autograd.is_multithreading_enabled(),
                torch.backends.cudnn.conv.fp32_precision,
                torch.backends.cuda.matmul.fp32_precision,
            )
        )
        return x.sin()

    op = SimpleNamespace(name="sine", cases=[Case("sine", lambda: Call(call), [(2, 3, 4, 5)])])
    assert first_use.passed(op, torch.empty(1))
    assert seen == {(False, "ieee", "ieee")}
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("op", OPS)
def test_its_case_draws_nothing_from_the_global_generator(op):
    state = torch.get_rng_state()
    OPS[op].cases[0].build()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_inside_a_backward_pass():
    x = torch.randn(2, 16, 8, 8, device="cuda", requires_grad=True)

    def hook(gradient):
        with use_backend("gpu"):
            ops.simam(gradient)

    y = x.sin()
    y.register_hook(hook)
    y.square().sum().backward()
    assert list(first_use._faults.values()) == [None]
