"""Prepares a module for inference in plain PyTorch, as someone who cares for its speed would."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.utils._pytree import tree_map_only

from agrikern.parity.runs import float_tensors
from agrikern.runtime.backend import use_backend
from agrikern.runtime.copies import deep_copy
from agrikern.swap import restore

SAME_RESULT = 1e-3  # a wrong rewrite is far above it, and fp32's rounding far below


def fuse(module: nn.Module) -> None:
    """Calls the outermost `fuse()` methods, with which the hosts and our layers fold BN."""
    method = getattr(module, "fuse", None)
    if inspect.ismethod(method) and _needs_no_arguments(method):
        method()
    else:
        for child in module.children():
            fuse(child)


def _needs_no_arguments(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True


@torch.no_grad()
def for_inference(module: nn.Module, example: Sequence[Any]) -> nn.Module:
    """A restored copy, with BN folded and activations in place wherever that keeps its result."""
    with use_backend("reference"):
        plain = restore(deep_copy(module)).eval()
        fuse(plain)
        expected = _results(plain, example)
        for rewrite in (lambda twin: _fold_norms(twin, example), _work_in_place):
            twin = deep_copy(plain)
            if rewrite(twin) and _gives(twin, example, expected):
                plain = twin
    return plain


def _results(module: nn.Module, example: Sequence[Any]) -> list[Tensor]:
    """With the inputs, which a rewrite must not change either."""
    inputs = tree_map_only(Tensor, Tensor.clone, tuple(example))
    return float_tensors((module(*inputs), inputs))


def _gives(module: nn.Module, example: Sequence[Any], expected: Sequence[Tensor]) -> bool:
    try:
        results = _results(module, example)
    except (AttributeError, RuntimeError, TypeError):  # its forward needs what was rewritten
        return False
    pairs = zip(results, expected, strict=True)
    return all((a - b).norm() <= SAME_RESULT * b.norm() for a, b in pairs)


def _work_in_place(module: nn.Module) -> bool:
    parts: list[Any] = [x for x in module.modules() if getattr(x, "inplace", None) is False]
    for part in parts:
        part.inplace = True
    return bool(parts)


def _fold_norms(module: nn.Module, example: Sequence[Any]) -> bool:
    """Folds each BN that is called on a conv's output."""
    norms = {m: name for name, m in module.named_modules() if isinstance(m, nn.BatchNorm2d)}
    if not norms:
        return False
    convs: dict[Tensor, nn.Conv2d] = {}
    pairs: dict[Any, nn.Conv2d] = {}

    def after_conv(conv: Any, _: Any, output: Tensor) -> None:
        convs[output] = conv

    def before_norm(norm: Any, args: Any) -> None:
        if args[0] in convs and norm.running_mean is not None:
            pairs[norm] = convs[args[0]]

    hooks = [m.register_forward_hook(after_conv) for m in module.modules() if type(m) is nn.Conv2d]
    hooks += [norm.register_forward_pre_hook(before_norm) for norm in norms]
    _results(module, example)
    for hook in hooks:
        hook.remove()
    for norm, conv in pairs.items():
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv_w=conv.weight,
            conv_b=conv.bias,
            bn_rm=norm.running_mean,
            bn_rv=norm.running_var,
            bn_eps=norm.eps,
            bn_w=norm.weight,
            bn_b=norm.bias,
        )
        # timm's norms hold their activation as a child.
        module.set_submodule(norms[norm], nn.Sequential(*norm.children()).eval())
    return bool(pairs)
