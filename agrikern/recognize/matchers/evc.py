"""EVC's encoding and its two branches. The block around them only wires its children."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from agrikern.ops.activation import Activation
from agrikern.ops.encoding import SoftEncoding
from agrikern.ops.layout import channels_last
from agrikern.ops.norm import Norm, norm_operands, with_operands
from agrikern.ops.norm_act import NormAct
from agrikern.ops.norm_act.reference import batch_norm_act
from agrikern.program.nodes import Add
from agrikern.recognize.matchers.parts import (
    Unit,
    conv_units,
    loose_parameters,
    modules_of,
    one_map,
)
from agrikern.recognize.matchers.pieces import add_scaled, mlp, scaled_residual
from agrikern.recognize.proposal import Proposal, Proven
from agrikern.recognize.scope import Scope

ENCODING_OPERATIONS = "_softmax add bmm mm mul pow sub sum"
UNIT_OPERATIONS = "add convolution empty mul native_batch_norm"
CENTER_OPERATIONS = f"{ENCODING_OPERATIONS} {UNIT_OPERATIONS} addmm mean relu sigmoid"
MLP_OPERATIONS = f"{UNIT_OPERATIONS} gelu native_group_norm sigmoid silu"
RELU = Activation("relu")
SILU = Activation("silu")


def _unit(scope: Scope, unit: Unit, x: Any, activation: Activation | None = None) -> Any:
    y = scope.call(unit.norm, scope.call(unit.conv, x))
    return scope.add(NormAct(y, activation=activation)) if activation else y


class Encoding(NamedTuple):
    codewords: str
    scale: str

    @classmethod
    def among(cls, tensors: dict[str, Tensor]) -> "Encoding | None":
        names = sorted(tensors, key=lambda name: -tensors[name].ndim)
        match [tensors[name].shape for name in names]:
            case [(codes, _), (scales,)] if codes == scales:
                return cls(*names)
        return None

    def emit(self, scope: Scope, x: Any) -> Any:
        return scope.add(SoftEncoding(x, scope.weight(self.codewords), scope.weight(self.scale)))


def center_gate(
    u: Tensor, encoded: Tensor, weight: Tensor, bias: Tensor, *operands: Tensor, norm: Norm
) -> Tensor:
    """ReLU(u + u ⊙ gate), which is u ⊙ (1 + gate) since u comes from a ReLU."""
    pooled = batch_norm_act(encoded, with_operands(norm, *operands), RELU, None).mean(1)
    return u * (1 + F.linear(pooled, weight, bias).sigmoid())[:, :, None, None]


class VisualCenter(NamedTuple):
    units: list[Unit]  # the bottleneck's three, its shortcut's, and the encoding's projection
    encoding: Encoding
    norm: str  # over the codewords
    linear: str

    def emit(self, scope: Scope, x: Any) -> Any:
        narrow, middle, widen, shortcut, projection = self.units
        direct = _unit(scope, shortcut, x)
        through = _unit(scope, widen, _unit(scope, middle, _unit(scope, narrow, x, RELU), RELU))
        u = scope.add(NormAct(scope.add(Add(direct, through)), activation=RELU))
        encoded = self.encoding.emit(scope, _unit(scope, projection, u, RELU))
        linear = [scope.weight(f"{self.linear}.{name}") for name in ("weight", "bias")]
        norm = scope.norm(self.norm)
        settings = with_operands(norm, None, None, None, None, None)
        return scope.torch(center_gate, u, encoded, *linear, *norm_operands(norm), norm=settings)


def image_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Over all of each image."""
    return channels_last(F.group_norm(x, 1, weight, bias, eps))


def _times_filter(vector: Tensor, depthwise: Tensor, bias: Tensor | None) -> Tensor:
    scaled = vector * depthwise.flatten()
    return scaled if bias is None else scaled + bias


class LightMlp(NamedTuple):
    norms: list[str]
    units: list[Unit]  # the depthwise 1×1 conv, the pointwise one, and the MLP's two
    gammas: list[str]

    def emit(self, scope: Scope, x: Any) -> Any:
        depthwise, pointwise, first, second = self.units
        mixer_norm, mlp_norm = map(scope.at, self.norms)
        mixer_gamma, mlp_gamma = map(scope.weight, self.gammas) if self.gammas else (None, None)
        # The depthwise conv is one factor per channel, which the norm before it takes.
        conv = scope.at(depthwise.conv)
        weight = scope.torch(
            _times_filter, mixer_norm.weight("weight"), conv.weight("weight"), None
        )
        bias = scope.torch(
            _times_filter, mixer_norm.weight("bias"), conv.weight("weight"), conv.weight("bias")
        )
        y = scope.torch(image_norm, x, weight, bias, eps=mixer_norm.setting("eps"))
        y = scope.add(NormAct(scope.call(depthwise.norm, y), activation=SILU))
        y = _unit(scope, pointwise, y, SILU)
        x = scope.torch(add_scaled, x, y, mixer_gamma) if mixer_gamma else scope.add(Add(x, y))

        affine = map(mlp_norm.weight, ("weight", "bias"))
        normed = scope.torch(image_norm, x, *affine, eps=mlp_norm.setting("eps"))
        return scaled_residual(
            scope,
            x,
            mlp_gamma,
            lambda factors: mlp(scope, normed, first.conv, second.conv, factors),
        )


def match_encoding(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    if not arity and not block._modules and (found := Encoding.among(loose_parameters(block))):
        channels = block.get_parameter(found.codewords).shape[1]
        variant = Proven("encoding", found.emit)
        yield Proposal(ENCODING_OPERATIONS, one_map(channels), lambda _: [variant])


def match_center(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    units = conv_units(block)
    layers = modules_of(block, nn.Conv2d, nn.BatchNorm2d)
    norms = modules_of(block, nn.BatchNorm1d)
    linears = modules_of(block, nn.Linear)
    encoding = Encoding.among(loose_parameters(block, layers, norms, linears))
    if not arity and encoding and (len(units), len(norms), len(linears)) == (5, 1, 1):
        center = VisualCenter(units, encoding, next(iter(norms)), next(iter(linears)))
        shapes = one_map(layers[units[0].conv].in_channels)
        yield Proposal(CENTER_OPERATIONS, shapes, lambda _: [Proven("visual_center", center.emit)])


def match_mlp(block: nn.Module, arity: int | None) -> Iterator[Proposal]:
    units = conv_units(block)
    gammas = list(dict(block.named_parameters(recurse=False)))
    norms = {
        name: m for name, m in block.named_children() if isinstance(m, nn.GroupNorm) and m.affine
    }
    if arity or len(units) != 4 or len(norms) != 2 or len(gammas) not in (0, 2):
        return
    channels = next(iter(norms.values())).num_channels
    if modules_of(block, nn.Conv2d)[units[0].conv].weight.shape == (channels, 1, 1, 1):
        variant = Proven("light_mlp", LightMlp(list(norms), units, gammas).emit)
        yield Proposal(MLP_OPERATIONS, one_map(channels), lambda _: [variant])
