"""Finds the live conv weights of a segment that one launch can cast and lay out for their convs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from agrikern.ops import weight_cast
from agrikern.ops.conv import Conv, phases
from agrikern.program.ir import Value
from agrikern.runtime.cuda_cast import Strides

MIN_WEIGHTS = 2  # a conv converts its own weight in one launch too


def live_filter(op: Any) -> Value | None:
    """A conv's weight, if that is the module's own tensor and nothing is computed from it first."""
    if not isinstance(op, Conv) or any(source.scale is not None for source in op.sources):
        return None
    weight: Any = op.filter.weight
    if not (isinstance(weight, Value) and weight.name and len(weight.shape or ()) == 4):
        return None
    is_summed = op.sources[0].upsample and phases.applies(op.filter.weight, op.geometry)
    return None if is_summed else weight


def weights_to_cast(ops: Sequence[Any], lookup: Callable[[Value], Tensor]) -> dict[Value, Strides]:
    """Each with the strides of its copy. They have the dtype and the device of the first."""
    found: dict[Value, Strides] = {}
    kind = None
    for op in ops:
        value = live_filter(op)
        if value is None or not weight_cast.has_kernel(weight := lookup(value)):
            continue
        strides = weight_cast.read_strides(weight.shape, op.geometry.is_depthwise(weight))
        if not weight_cast.is_ready(weight, strides):
            kind = kind or (weight.dtype, weight.device)
            if kind == (weight.dtype, weight.device):
                found[value] = strides
    return found if len(found) >= MIN_WEIGHTS else {}
