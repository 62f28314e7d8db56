"""Gives a fused model back the BNs and branches that training needs, keeping its function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from agrikern import layers
from agrikern.models.detector import Detector
from agrikern.runtime.backend import use_backend

FOLDABLE = (layers.Conv, layers.RepConv, layers.IDetect)


class Unfolded(NamedTuple):
    model: Detector
    restored_norms: list[nn.Module]  # they add the folded bias, and know nothing of the data yet


@torch.no_grad()
def unfold(source: Detector) -> Unfolded:
    """A copy of `source`, with the tensors that it had before `fuse()`."""
    with torch.random.fork_rng(devices=[]):
        model = Detector(source.yaml)
    model.load_state_dict(source.state_dict(), strict=False)
    norms: list[nn.Module] = []
    for name, block in model.named_modules():
        saved: Any = source.get_submodule(name) if isinstance(block, FOLDABLE) else None
        if isinstance(block, layers.Conv) and isinstance(saved.bn, nn.Identity):
            norms.append(_set_affine(block.bn, scale=1.0, shift=saved.conv.bias))
        elif isinstance(block, layers.RepConv) and not hasattr(block, "rbr_reparam"):
            norms += _unmerge(block, saved)
        elif isinstance(block, layers.IDetect) and not hasattr(saved, "ia"):
            reset_implicit_layers(block)
    return Unfolded(model, norms)


def _set_affine(norm: Any, scale: float, shift: Tensor | float) -> nn.Module:
    """Makes a BN compute scale · z + shift in eval mode."""
    norm.running_mean.zero_()
    norm.running_var.fill_(1 - norm.eps)
    norm.weight.fill_(scale)
    norm.bias[:] = shift
    return norm


def _unmerge(block: Any, saved: Any) -> list[nn.Module]:
    """The 3×3 branch takes the merged filter, and the other branches start at zero."""
    if not hasattr(saved, "rbr_reparam"):
        return []
    conv, norm = block.rbr_dense
    conv.weight.copy_(saved.rbr_reparam.weight)
    norms = [module for module in block.modules() if isinstance(module, nn.BatchNorm2d)]
    for other in norms:
        _set_affine(other, scale=0.0, shift=0.0)
    _set_affine(norm, scale=1.0, shift=saved.rbr_reparam.bias)
    return list(norms)


@torch.no_grad()
def reset_implicit_layers(head: layers.IDetect) -> None:
    for offset, scale in zip(head.ia, head.im, strict=True):
        offset.implicit.zero_()
        scale.implicit.fill_(1)


@torch.no_grad()
def calibrate(model: Detector, norms: Sequence[str], images: Tensor) -> None:
    """Gives these BNs the statistics of `images`, and leaves the eval output as it is.

    Training normalises by the batch's statistics, so it then starts from the same function.
    """

    def refit(norm: Any, inputs: tuple[Tensor]) -> None:
        # γ(z − μ)/σ + β = γ′(z − μ′)/σ′ + β′, where γ′ = γσ′/σ and β′ = β + γ(μ′ − μ)/σ
        var, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        slope = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias += slope * (mean - norm.running_mean)
        norm.weight.copy_(slope * (var + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(var)

    hooks = [model.get_submodule(name).register_forward_pre_hook(refit) for name in norms]
    was_training = model.training
    with use_backend("reference"):
        model.eval()(images)
    model.train(was_training)
    for hook in hooks:
        hook.remove()
