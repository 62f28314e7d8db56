"""Every op gives the same for any strides, and changes neither its inputs nor its gradients."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from agrikern.ops.dispatch import OPS
from agrikern.parity.rule import float_tensors
from tests.support import channels_last, error, kernels_run


def channel_slice(x):
    return channels_last(torch.cat([x[:, :1], x, x[:, :2]], 1))[:, 1 : 1 + x.shape[1]]


def offset_by_one(x):
    flat = torch.cat([x.new_zeros(1), x.permute(0, 2, 3, 1).flatten()])
    return flat[1:].view(x.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)


VIEWS = {
    "channels-last": channels_last,
    "channel-slice": channel_slice,
    "transposed": lambda x: x.mT.contiguous().mT,
    "every-second-column": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "every-second-image": lambda x: channels_last(x.repeat_interleave(2, 0))[::2],
    "offset-by-one": offset_by_one,
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def build(op, device, view=channels_last):
    module, inputs = op.cases[0].build()
    trainable = op.cases[0].trainable
    inputs = tree_map_only(
        torch.Tensor, lambda x: view(x.to(device)).requires_grad_(trainable), inputs
    )
    return module.to(device), inputs


def gradients(module, inputs, outputs, upstream):
    leaves = [*float_tensors(inputs), *module.parameters()]
    return (
        torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)
        if leaves[0].requires_grad
        else ()
    )


@each_op
@each_device
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_of_inputs_and_gradients(op, device, view):
    module, inputs = build(op, device)
    outputs = float_tensors(module(*inputs))
    upstream = [torch.randn_like(y) for y in outputs]
    expected = gradients(module, inputs, outputs, upstream)

    module, views = build(op, device, view)
    with kernels_run() as ran:
        results = float_tensors(module(*views))
    strided = [view(g) if g.ndim == 4 else g for g in upstream]
    first, second = (gradients(module, views, results, strided) for _ in range(2))
    assert op.name in ran
    assert error((results, first), (outputs, expected)) < 1e-5
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, float_tensors((views, strided)), float_tensors((inputs, upstream))))


@each_op
def test_gradient_of_a_plain_sum(op):
    module, inputs = build(op, "cpu")
    outputs = float_tensors(module.eval()(*inputs))
    expanded = [y.new_ones(()).expand_as(y) for y in outputs]
    results = [
        gradients(module, inputs, outputs, g) for g in (expanded, list(map(torch.clone, expanded)))
    ]
    assert error((outputs, results[0]), (outputs, results[1])) < 1e-6


@each_op
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_output_keeps_the_layout(op, layout):
    module, inputs = build(op, "cpu", lambda x: x.clone(memory_format=layout))
    for y in float_tensors(module(*inputs)):
        assert y.is_contiguous(memory_format=layout if y.ndim == 4 else torch.contiguous_format)


@each_op
@each_device
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_overflow_stays_visible(op, device, poison):
    module, inputs = build(op, device)
    if op.cases[0].trainable:
        outputs = float_tensors(module(*inputs))
        grads = gradients(module, inputs, outputs, [torch.full_like(y, poison) for y in outputs])
        assert not any(g.isfinite().all() for g in grads)
    with torch.no_grad():
        float_tensors(inputs)[0][0, 0, 0, 0] = poison
        assert not all(y.isfinite().all() for y in float_tensors(module.eval()(*inputs)))


@each_op
def test_empty_batch(op):
    module, inputs = build(op, "cpu", lambda x: x[:0])
    assert all(len(y) == 0 for y in float_tensors(module.eval()(*inputs)))


@pytest.mark.parametrize(
    "op", [op for op in OPS.values() if op.cases[0].trainable], ids=lambda op: op.name
)
def test_double_backward_raises(op):
    module, inputs = build(op, "cpu")
    x = float_tensors(inputs)[0]
    (grad,) = torch.autograd.grad(module(*inputs).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()
