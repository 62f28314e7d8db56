"""gnconv, and the HorBlock around it."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from agrikern.ops.depthwise.gated import GatedDepthwise
from agrikern.program.nodes import Call, InFloat32, Split
from agrikern.recognize.matchers.parts import (
    constants,
    is_pointwise,
    loose_parameters,
    modules_of,
    one_map,
)
from agrikern.recognize.matchers.pieces import Projection, layer_norm, mlp, scaled_residual
from agrikern.recognize.proposal import Proposal, Proven
from agrikern.recognize.scope import Scope

CONV_OPERATIONS = "convolution mul"
BLOCK_OPERATIONS = (
    f"{CONV_OPERATIONS} add addmm div gelu mean mm native_layer_norm pow rsqrt sqrt sub var"
)


def scaled_parts(tensor: Tensor, sizes: tuple[int, ...], scale: float) -> Any:
    parts = (tensor if scale == 1 else tensor * scale).split_with_sizes(sizes)
    return parts if len(parts) > 1 else parts[0]


class GatedConv(NamedTuple):
    """Each order's product is the epilogue of its share of the depthwise conv."""

    first: str
    depthwise: str
    links: list[str]  # the 1×1 conv after each product
    scale: float

    def emit(self, scope: Scope, x: Any, factors: Any = None) -> Any:
        """`factors` scale the result's channels."""
        first = Projection.of(scope, self.first)
        links = [Projection.of(scope, name) for name in self.links]
        links[-1] = links[-1].scaled(scope, factors) if factors else links[-1]
        widths = tuple(link.weight.shape[1] for link in links)
        # A product of five factors can pass 65,504 where the result does not.
        widens = scope.conv_dtype(first.weight) is torch.float16

        def wide(value: Any) -> Any:
            return scope.torch(Tensor.float, value, shape=value.shape) if widens else value

        def add(op: Any) -> Any:
            return scope.add(InFloat32(op) if widens else op)

        def parts(name: str) -> tuple[Any, ...]:
            whole = wide(scope.weight(f"{self.depthwise}.{name}"))
            split = Call(scaled_parts, (whole,), {"sizes": widths, "scale": self.scale})
            return scope.add_several(split, count=len(widths))

        projected = wide(scope.add(first.applied_to(x)))
        y, *maps = scope.add_several(Split(projected, (widths[0], *widths)), count=len(widths) + 1)
        for source, weight, bias, link in zip(
            maps, parts("weight"), parts("bias"), links, strict=True
        ):
            product = add(GatedDepthwise(source, weight, bias, gate=y))
            y = add(Projection(*map(wide, link)).applied_to(product))
        return scope.torch(Tensor.half, y) if widens else y


class HorBlock(NamedTuple):
    norms: list[str]
    mixer: GatedConv
    linears: list[str]
    gammas: list[str]

    def emit(self, scope: Scope, x: Any) -> Any:
        mixer_gamma, mlp_gamma = map(scope.weight, self.gammas) if self.gammas else (None, None)
        mixer_norm, mlp_norm = map(scope.at, self.norms)
        x = scaled_residual(
            scope, x, mixer_gamma, partial(self.mixer.emit, scope, _normed(mixer_norm, x))
        )
        return scaled_residual(
            scope, x, mlp_gamma, partial(mlp, scope, _normed(mlp_norm, x), *self.linears)
        )


def _normed(norm: Scope, x: Any) -> Any:
    weight = norm.weight("weight")
    widens = norm.conv_dtype(weight) is not norm.tensor(weight).dtype  # under autocast
    eps = norm.module.eps
    return norm.torch(layer_norm, x, weight, norm.weight("bias"), eps=eps, widens=widens)


def _gated_convs(block: nn.Module, convs: dict[str, Any]) -> list[GatedConv]:
    """One for each scale that the block might use, or none if the convs are no gnconv's."""
    stencils = [name for name, conv in convs.items() if not is_pointwise(conv)]
    if len(stencils) != 1 or len(convs) < 3 or any(conv.bias is None for conv in convs.values()):
        return []
    (depthwise,) = stencils
    # By width: the links, proj_out, proj_in.
    *links, first = sorted(
        convs.keys() - {depthwise}, key=lambda name: convs[name].weight.shape[1::-1]
    )
    channels = convs[first].in_channels
    widths = [channels >> i for i in reversed(range(len(links)))]
    wanted = [*((min(2 * width, channels), width) for width in widths), (2 * channels, channels)]
    is_shaped = [convs[name].weight.shape[:2] for name in (*links, first)] == wanted
    if not is_shaped or convs[depthwise].weight.shape[:2] != (sum(widths), 1):
        return []
    owner = block.get_submodule(first.rpartition(".")[0])
    return [GatedConv(first, depthwise, links, scale) for scale in constants(owner, 1.0)]


def match_conv(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    convs = modules_of(block, nn.Conv2d)
    if not arity and not loose_parameters(block, convs) and (found := _gated_convs(block, convs)):
        variants = [Proven("gnconv", variant.emit) for variant in found]
        yield Proposal(
            CONV_OPERATIONS, one_map(convs[found[0].first].in_channels), lambda _: variants
        )


def match_block(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    convs = modules_of(block, nn.Conv2d)
    linears = modules_of(block, nn.Linear)
    norms = {
        name: m
        for name, m in block.named_children()
        if hasattr(m, "eps") and {"weight", "bias"} == dict(m.named_parameters()).keys()
    }
    gammas = list(loose_parameters(block, convs, linears, norms))
    if arity or len(linears) != 2 or len(norms) != 2 or len(gammas) not in (0, 2):
        return
    blocks = [
        HorBlock(list(norms), mixer, list(linears), gammas) for mixer in _gated_convs(block, convs)
    ]
    if variants := [Proven("horblock", variant.emit) for variant in blocks]:
        channels = next(iter(linears.values())).in_features
        yield Proposal(BLOCK_OPERATIONS, one_map(channels), lambda _: variants)
