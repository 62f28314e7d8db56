"""The fused functions under the layers. Each folder here is one op."""

from agrikern.ops.activation import Activation
from agrikern.ops.anchor_free import decode_anchor_free
from agrikern.ops.anchor_free.arguments import Keypoints
from agrikern.ops.atrous import switchable_atrous_conv
from agrikern.ops.atrous.arguments import Atrous, Pointwise
from agrikern.ops.bifpn import weighted_sum
from agrikern.ops.box_loss import ciou_loss, siou_loss
from agrikern.ops.conv import conv_bn_act, pack_filter
from agrikern.ops.conv.arguments import Source
from agrikern.ops.coordinate import coordinate_attention
from agrikern.ops.coordinate.arguments import CoordinateGate
from agrikern.ops.criss_cross import criss_cross_attention
from agrikern.ops.decode import decode_boxes
from agrikern.ops.depthwise import depthwise_bn_act
from agrikern.ops.depthwise.gated import gated_depthwise
from agrikern.ops.eca import efficient_channel_attention
from agrikern.ops.encoding import soft_encoding
from agrikern.ops.focal import focal_loss
from agrikern.ops.gates import cbam
from agrikern.ops.gates.arguments import ChannelGate, SpatialGate
from agrikern.ops.max_pool import max_pool_2x2
from agrikern.ops.nam_gate import nam
from agrikern.ops.norm import Norm
from agrikern.ops.norm_act import batch_norm_act
from agrikern.ops.pyramid import pyramid_pool
from agrikern.ops.simam_gate import simam

__all__ = [
    "Activation",
    "Atrous",
    "ChannelGate",
    "CoordinateGate",
    "Keypoints",
    "Norm",
    "Pointwise",
    "Source",
    "SpatialGate",
    "batch_norm_act",
    "cbam",
    "ciou_loss",
    "conv_bn_act",
    "coordinate_attention",
    "criss_cross_attention",
    "decode_anchor_free",
    "decode_boxes",
    "depthwise_bn_act",
    "efficient_channel_attention",
    "focal_loss",
    "gated_depthwise",
    "max_pool_2x2",
    "nam",
    "pack_filter",
    "pyramid_pool",
    "simam",
    "siou_loss",
    "soft_encoding",
    "switchable_atrous_conv",
    "weighted_sum",
]
