"""The fused functions under the layers. Each folder here is one op."""

from agrikern.ops.activation import Activation
from agrikern.ops.atrous import switchable_atrous_conv
from agrikern.ops.atrous.arguments import Atrous, Pointwise
from agrikern.ops.criss_cross import criss_cross_attention
from agrikern.ops.depthwise import depthwise_bn_act
from agrikern.ops.gates import cbam
from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.ops.bifpn import weighted_sum
from agrikern.ops.conv import conv_bn_act, pack_filter
from agrikern.ops.conv.arguments import Source
from agrikern.ops.decode import decode_boxes
from agrikern.ops.max_pool import max_pool_2x2
from agrikern.ops.norm import Norm
from agrikern.ops.norm_act import batch_norm_act
from agrikern.ops.pyramid import pyramid_pool

__all__ = [
    "Activation",
    "Norm",
    "Atrous",
    "Pointwise",
    "ChannelGate",
    "SpatialGate",
    "cbam",
    "criss_cross_attention",
    "depthwise_bn_act",
    "switchable_atrous_conv",
    "weighted_sum",
    "Source",
    "batch_norm_act",
    "conv_bn_act",
    "decode_boxes",
    "max_pool_2x2",
    "pack_filter",
    "pyramid_pool",
]
