"""EVC's encoding and its two branches. The block around them only wires its children."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from agrikern.layers.fusion import Binder
from agrikern.layers.fusion.evc import Encode, light_mlp, visual_center
from agrikern.swap.matchers.parts import (
    conv_units,
    loose_parameters,
    modules_of,
    one_map,
    part,
    parts,
)
from agrikern.swap.probe import prove

ENCODING_OPERATIONS = "_softmax add bmm mm mul pow sub sum"
UNIT_OPERATIONS = "add convolution empty mul native_batch_norm"
CENTER_OPERATIONS = f"{ENCODING_OPERATIONS} {UNIT_OPERATIONS} addmm mean relu sigmoid"
MLP_OPERATIONS = f"{UNIT_OPERATIONS} gelu native_group_norm sigmoid silu"


def _encoding(tensors: dict[str, Tensor]) -> Callable[[Any], Encode] | None:
    names = sorted(tensors, key=lambda name: -tensors[name].ndim)
    match [tensors[name].shape for name in names]:
        case [(codes, _), (scales,)] if codes == scales:
            return lambda b: Encode(*parts(b, names))
    return None


def match_encoding(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    if block._modules or not (binder := _encoding(loose_parameters(block))):
        return None
    channels = binder(block).codewords.shape[1]
    return prove(block, method, one_map(channels, ENCODING_OPERATIONS), lambda _: [binder])


def match_center(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    units, layers = conv_units(block), modules_of(block, nn.Conv2d, nn.BatchNorm2d)
    norms, linears = modules_of(block, nn.BatchNorm1d), modules_of(block, nn.Linear)
    encode = _encoding(loose_parameters(block, layers, norms, linears))
    if not encode or (len(units), len(norms), len(linears)) != (5, 1, 1):
        return None
    binders = [
        lambda b: visual_center(
            [parts(b, unit) for unit in units], encode(b), *parts(b, [*norms, *linears])
        )
    ]
    return prove(
        block,
        method,
        one_map(part(block, units[0][0]).in_channels, CENTER_OPERATIONS),
        lambda _: binders,
    )


def match_mlp(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    units, gammas = conv_units(block), list(dict(block.named_parameters(recurse=False)))
    norms = [name for name, m in block.named_children() if isinstance(m, nn.GroupNorm) and m.affine]
    if len(units) != 4 or len(norms) != 2 or len(gammas) not in (0, 2):
        return None
    channels = part(block, norms[0]).num_channels
    if part(block, units[0][0]).weight.shape != (channels, 1, 1, 1):
        return None
    binders = [
        lambda b: light_mlp(
            parts(b, norms), [parts(b, unit) for unit in units], parts(b, gammas or [None, None])
        )
    ]
    return prove(block, method, one_map(channels, MLP_OPERATIONS), lambda _: binders)
