"""gnconv, and the HorBlock around it."""

from collections.abc import Callable
from typing import Any

from torch import nn

from agrikern.layers.fusion import Binder
from agrikern.layers.fusion.conv_step import ConvStep
from agrikern.layers.fusion.transformer import GatedConv, hor_block
from agrikern.swap.matchers.parts import (
    constants,
    is_pointwise,
    loose_parameters,
    modules_of,
    one_map,
    part,
    parts,
)
from agrikern.swap.probe import prove

CONV_OPERATIONS = "convolution mul"
BLOCK_OPERATIONS = (
    f"{CONV_OPERATIONS} add addmm div gelu mean mm native_layer_norm pow rsqrt sqrt sub var"
)


def _gated_convs(block: nn.Module, convs: dict[str, Any]) -> list[Callable[[Any], GatedConv]]:
    """One binder for each scale that the block might use, or none if the convs are no gnconv's."""
    stencils = [name for name, conv in convs.items() if not is_pointwise(conv)]
    if len(stencils) != 1 or len(convs) < 3 or any(conv.bias is None for conv in convs.values()):
        return []
    (depthwise,), step = stencils, ConvStep.of(convs[stencils[0]])
    # By width: the links, proj_out, proj_in.
    *links, first = sorted(
        convs.keys() - {depthwise}, key=lambda name: convs[name].weight.shape[1::-1]
    )
    channels = convs[first].in_channels
    widths = [channels >> i for i in reversed(range(len(links)))]
    wanted = [*((min(2 * width, channels), width) for width in widths), (2 * channels, channels)]
    if (
        [convs[name].weight.shape[:2] for name in (*links, first)] != wanted
        or step is None
        or not step.geometry.is_depthwise(step.filter.weight)
        or step.geometry.groups != sum(widths)
    ):
        return []

    def binder(scale: float) -> Callable[[Any], GatedConv]:
        return lambda b: GatedConv.of(part(b, first), part(b, depthwise), parts(b, links), scale)

    return list(map(binder, constants(block.get_submodule(first.rpartition(".")[0]), 1.0)))


def match_conv(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    convs = modules_of(block, nn.Conv2d)
    if loose_parameters(block, convs) or not (binders := _gated_convs(block, convs)):
        return None
    channels = binders[0](block).proj_in.filter.weight.shape[1]
    return prove(block, method, one_map(channels, CONV_OPERATIONS), lambda _: binders)


def match_block(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    convs, linears = modules_of(block, nn.Conv2d), modules_of(block, nn.Linear)
    norms = {
        name: m
        for name, m in block.named_children()
        if hasattr(m, "eps") and {"weight", "bias"} == dict(m.named_parameters()).keys()
    }
    gammas = list(loose_parameters(block, convs, linears, norms))
    if len(linears) != 2 or len(norms) != 2 or len(gammas) not in (0, 2):
        return None

    def binder(mixer: Callable[[Any], GatedConv]) -> Binder:
        return lambda b: hor_block(
            parts(b, norms), mixer(b), parts(b, linears), parts(b, gammas or [None, None])
        )

    binders, channels = (
        list(map(binder, _gated_convs(block, convs))),
        next(iter(linears.values())).in_features,
    )
    return (
        prove(block, method, one_map(channels, BLOCK_OPERATIONS), lambda _: binders)
        if binders
        else None
    )
