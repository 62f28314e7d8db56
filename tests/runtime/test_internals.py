"""Each private function of PyTorch that we call still exists, and means what we take it to."""

import torch
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.flop_counter import FlopCounterMode

from agrikern.runtime import internals


def test_transforms():
    seen = []

    def look(x):
        seen.append(internals.is_transforming())
        return x

    x = look(torch.ones(2))
    torch.vmap(look)(x)
    for context in (forward_ad.dual_level(), FlopCounterMode(display=False)):
        with context:
            look(x)
    assert seen == [False, True, True, True]


def test_autocast():
    assert not internals.may_autocast()
    with torch.autocast("cpu"):
        assert internals.may_autocast()


def test_hooks():
    assert not internals.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert internals.has_saved_tensor_hooks()
    with register_module_forward_hook(print) as handle:
        assert handle.id in internals.global_hook_ids()
    assert handle.id not in internals.global_hook_ids()


def test_batched_gradients():
    stacked = torch.randn(3, 2)
    batched = internals.as_batch(stacked)
    assert internals.is_batched(batched)
    assert not internals.is_batched(stacked)
    assert torch.equal(internals.without_batch(batched), stacked)


def test_direct_apply_skips_the_python_part():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: 2 * x)

    apply = internals.direct_apply(Twice)
    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(apply(x), x) == (2,)
    assert not hasattr(apply, "__code__")


def test_constant_while_compiling():
    marked = internals.constant_while_compiling(lambda: None)
    assert vars(marked) == vars(torch.compiler.assume_constant_result(lambda: None))


def test_above_autograd():
    x = torch.ones(2, requires_grad=True)
    with torch._C._AutoDispatchBelowAutograd():
        with internals.above_autograd():
            assert (2 * x).requires_grad
        assert not (2 * x).requires_grad


def test_base_of():
    x = torch.ones(4)
    assert internals.base_of(x[1:].view(3, 1)) is x
    assert internals.base_of(x) is None
