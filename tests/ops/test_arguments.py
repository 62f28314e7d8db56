"""A wrong shape, dtype or device gets an error that names the argument."""

import re

import pytest
import torch
from torch import nn

from agrikern import ops
from agrikern.ops import (
    Norm,
    Source,
    batch_norm_act,
    conv_bn_act,
    decode_boxes,
    max_pool_2x2,
    pyramid_pool,
)

X, W, V = torch.rand(2, 4, 6, 6), torch.rand(8, 4, 1, 1), torch.rand(4)
HEAD, ANCHORS, STRIDES = [torch.rand(1, 12, 2, 2)], torch.rand(1, 2, 2), torch.ones(1)
TAPS = torch.rand(4, 1, 3, 3)
ATROUS = ops.Atrous(*torch.rand(2, 4, 4, 3, 3), *[ops.Pointwise(W[:4], V)] * 3)

WRONG = [
    ("x must be a tensor", lambda: batch_norm_act([X], None)),
    ("x must have 4 dimensions", lambda: batch_norm_act(X[0], None)),
    ("x must have a floating-point dtype", lambda: batch_norm_act(X.long(), None)),
    ("norm must be a Norm", lambda: batch_norm_act(X, nn.BatchNorm2d(4))),
    ("norm.weight must have shape (4,), got (3,)", lambda: batch_norm_act(X, Norm(V[:3]))),
    ("norm.bias must have dtype torch.float32", lambda: batch_norm_act(X, Norm(V, V.double()))),
    ("norm.running_var must be on cpu", lambda: batch_norm_act(X, Norm(V, V, V, V.to("meta")))),
    ("norm needs both", lambda: batch_norm_act(X, Norm(V, V, V))),
    ("activation must be one of", lambda: batch_norm_act(X, None, "tanh")),
    ("residual must have shape", lambda: batch_norm_act(X, None, None, X[:1])),
    ("x must hold at least one", lambda: conv_bn_act([], W)),
    ("x[1] must have shape (2, 4, 6, 6)", lambda: conv_bn_act([X, X[:, :, 1:]], W)),
    ("x[1] must have shape (2, 4, 3, 3)", lambda: conv_bn_act([X, Source(X, upsample=True)], W)),
    ("x[1] must have dtype", lambda: conv_bn_act([X, X.half()], W)),
    ("x[1] must be on cpu", lambda: conv_bn_act([X, X.to("meta")], W)),
    ("weight must be a tensor", lambda: conv_bn_act(X, None)),
    ("weight must have shape (8, 8, 1, 1)", lambda: conv_bn_act([X, X], W)),
    ("weight must have dtype", lambda: conv_bn_act(X, W.bfloat16())),
    ("weight must be on cpu", lambda: conv_bn_act(X, W.to("meta"))),
    ("weight of shape (8, 4, 7, 7) gives no output", lambda: conv_bn_act(X, W.repeat(1, 1, 7, 7))),
    ("bias must have shape (8,)", lambda: conv_bn_act(X, W, V)),
    ("norm.weight must have shape (8,)", lambda: conv_bn_act(X, W, None, Norm(V))),
    ("residual must have shape (2, 8, 6, 6)", lambda: conv_bn_act(X, W, residual=X)),
    ("stride must be", lambda: conv_bn_act(X, W, stride=0)),
    ("padding must be", lambda: conv_bn_act(X, W, padding=(1, -1))),
    ("dilation must be", lambda: conv_bn_act(X, W, dilation=1.5)),
    ("groups must divide", lambda: conv_bn_act(X, W, groups=3)),
    ("sizes must be", lambda: pyramid_pool(X, (5, 4))),
    ("sizes must be", lambda: pyramid_pool(X, ())),
    ("x[0].scale must have shape ()", lambda: conv_bn_act([Source(X, scale=V)], W)),
    ("weight must be 3×3, 5×5 or 7×7", lambda: ops.depthwise_bn_act(X, W)),
    (
        "weight must have shape (4, 1, 3, 3)",
        lambda: ops.depthwise_bn_act(X, torch.rand(5, 1, 3, 3)),
    ),
    ("stride must be", lambda: ops.depthwise_bn_act(X, TAPS, stride=2, keep_input=True)),
    (
        "residual must have shape (2, 8, 6, 6)",
        lambda: ops.depthwise_bn_act(X, TAPS, residual=X, keep_input=True),
    ),
    ("channel must be a ChannelGate", lambda: ops.cbam(X, W)),
    ("channel.first must have shape (4, 4, 1, 1)", lambda: ops.cbam(X, ops.ChannelGate(W))),
    (
        "channel.second must have shape (4, 8, 1, 1)",
        lambda: ops.cbam(X, ops.ChannelGate(W, None, W)),
    ),
    (
        "spatial.weight must have shape (1, 2, 3, 3)",
        lambda: ops.cbam(X, ops.ChannelGate(W[:4]), ops.SpatialGate(TAPS)),
    ),
    ("weight must have an odd number of taps", lambda: ops.efficient_channel_attention(X, V)),
    ("weight must have shape (1, 1, 3)", lambda: ops.efficient_channel_attention(X, V[:3])),
    ("bias must have shape (1,)", lambda: ops.efficient_channel_attention(X, TAPS[:1, :, 0], V)),
    ("gate must be a CoordinateGate", lambda: ops.coordinate_attention(X, W)),
    (
        "gate.columns must have shape (4, 8, 1, 1)",
        lambda: ops.coordinate_attention(X, ops.CoordinateGate(W, W.transpose(0, 1), W)),
    ),
    (
        "norm.weight must have shape (4,)",
        lambda: ops.coordinate_attention(X, ops.CoordinateGate(*[W[:4]] * 3, norm=Norm(V[:3]))),
    ),
    ("k must have shape", lambda: ops.criss_cross_attention(X, X[:, :2], X)),
    ("v must have shape (2, 4, 6, 6)", lambda: ops.criss_cross_attention(X, X, X[:, :, 1:])),
    ("gamma must have shape (1,)", lambda: ops.criss_cross_attention(X, X, X, V)),
    ("residual must have shape", lambda: ops.criss_cross_attention(X, X, X, None, X[:1])),
    ("maps[1] must have shape (2, 4, 6, 6)", lambda: ops.weighted_sum([X, X[:, :2]], V[:2])),
    ("weights must have shape (2,)", lambda: ops.weighted_sum([X, X], V)),
    ("normalization must be one of", lambda: ops.weighted_sum([X], V[:1], "l2")),
    ("weights must be an Atrous", lambda: ops.switchable_atrous_conv(X, W)),
    ("x must be at least 3×3", lambda: ops.switchable_atrous_conv(X[:, :, :2], ATROUS)),
    ("padding must be half", lambda: ops.switchable_atrous_conv(X, ATROUS, padding=2)),
    (
        "weights.switch.weight must have shape (1, 4, 1, 1)",
        lambda: ops.switchable_atrous_conv(X, ATROUS),
    ),
    ("pred must have shape (n, 4)", lambda: ops.siou_loss(V, V)),
    ("target must have shape (1, 4)", lambda: ops.ciou_loss(V[None], V)),
    ("reduction must be one of", lambda: ops.siou_loss(V[None], V[None], "average")),
    ("targets must have shape (4,)", lambda: ops.focal_loss(V, V[:3])),
    ("gamma must be at least 0", lambda: ops.focal_loss(V, V, -1)),
    ("codewords must have shape (4, 4)", lambda: ops.soft_encoding(X, W, V)),
    ("norm must be a Norm with a weight", lambda: ops.nam(X, Norm())),
    ("norm.weight must have shape (4,)", lambda: ops.nam(X, Norm(V[:3], V))),
    ("gate must have shape", lambda: ops.gated_depthwise(X, TAPS, None, X[:1])),
    ("x must be at least 2×2", lambda: max_pool_2x2(X[:, :, :1])),
    ("maps must be a list", lambda: decode_boxes(HEAD[0], ANCHORS, STRIDES)),
    ("maps[1] must have shape", lambda: decode_boxes([*HEAD, X], ANCHORS, STRIDES)),
    ("maps must have at least 5 channels", lambda: decode_boxes([X], ANCHORS, STRIDES)),
    ("anchors must have shape", lambda: decode_boxes(HEAD, ANCHORS.repeat(2, 1, 1), STRIDES)),
    ("strides must be on cpu", lambda: decode_boxes(HEAD, ANCHORS, STRIDES.to("meta"))),
]


@pytest.mark.parametrize(("message", "call"), WRONG, ids=[message for message, _ in WRONG])
def test_error_names_the_argument(message, call):
    with pytest.raises((TypeError, ValueError), match=f"^{re.escape(message)}"):
        call()


def test_lazily_negated_view_is_read_by_its_values():
    negated = torch._neg_view(X)
    assert torch.equal(batch_norm_act(negated, None, "relu"), torch.zeros_like(X))
