"""A block's fused forward, as steps over its live children.

A layer or a matcher describes a block with the combinators here. The description is rebuilt on
every call, so it always has the block's present children, weights, modes and hooks.
"""

from agrikern.layers.fusion.flow import Feature, Refusal, Step
from agrikern.layers.fusion.leaves import chain
from agrikern.layers.fusion.wiring import Branches, Concatenate, Pyramid, Sum
from agrikern.layers.fusion.wrapper import Binder, Layer, fused

__all__ = [
    "Binder",
    "Branches",
    "Concatenate",
    "Feature",
    "Layer",
    "Pyramid",
    "Refusal",
    "Step",
    "Sum",
    "chain",
    "fused",
]
