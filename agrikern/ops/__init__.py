"""The fused functions under the layers. Each folder here is one op."""

from agrikern.ops.activation import Activation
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
    "Source",
    "batch_norm_act",
    "conv_bn_act",
    "decode_boxes",
    "max_pool_2x2",
    "pack_filter",
    "pyramid_pool",
]
