"""For `freeze`: weights become constants, which are computed with, cast and packed once."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.atrous import SwitchableAtrous
from agrikern.ops.conv import Conv, pack_filter, phases
from agrikern.ops.decode import DecodeBoxes
from agrikern.ops.norm import Norm
from agrikern.program.ir import Segment, Value, substitute
from agrikern.program.nodes import InFloat32
from agrikern.program.traced import Traced
from agrikern.runtime.maps import widened


@dataclass(frozen=True)
class Constants:
    # Each weight as it was before any cast, so that a half-precision result is rounded once.
    tensors: dict[Value, Tensor]
    dtypes: dict[str, torch.dtype]  # in which each block runs, by its path


def fold_constants(segment: Segment, constants: Constants) -> Segment:
    """Nodes that read only weights are run now, and their results join the constants."""
    known = constants.tensors
    nodes = []
    for node in segment.nodes:
        if isinstance(node.op, Traced):
            nodes.append(node)
            continue
        op = substitute(node.op, lambda value: known.get(value, value))
        if node.output.is_weight:
            result = op.reference(*op.operands())
            known.update(
                zip(node.outputs, [result] if len(node.outputs) == 1 else result, strict=True)
            )
        else:
            nodes.append(replace(node, op=op))
    return segment.with_nodes(nodes)


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    """Norms stay in fp32 at least."""
    if isinstance(tree, Tensor):
        return tree.detach().to(dtype) if tree.is_floating_point() else tree
    if isinstance(tree, list | tuple):
        inner = torch.promote_types(dtype, torch.float32) if isinstance(tree, Norm) else dtype
        members = [_cast(member, inner) for member in tree]
        return getattr(type(tree), "_make", type(tree))(members)
    return tree


def _packed(op: Any, dtype: torch.dtype) -> Any:
    if isinstance(op, InFloat32):
        return InFloat32(_packed(op.op, torch.float32))
    if isinstance(op, DecodeBoxes):
        return op
    # NAM's tables are read in fp32.
    names = [field.name for field in fields(op) if field.name not in ("gate", "table")]
    cast = replace(op, **{name: _cast(getattr(op, name), dtype) for name in names})
    if isinstance(op, Conv):
        filter_ = pack_filter(cast.filter.weight, op.geometry.groups)
        if op.sources[0].upsample and phases.applies(filter_.weight, op.geometry):
            stacked = phases.phase_weight(widened(op.filter.weight)).to(dtype)
            filter_ = filter_._replace(phases=pack_filter(stacked))
        return replace(cast, filter=filter_, has_constant_scales=True)
    if isinstance(op, SwitchableAtrous):
        near, far = (pack_filter(f.weight, op.geometry.groups) for f in cast.weights.filters)
        return replace(cast, weights=cast.weights._replace(near=near, far=far))
    return cast


def pack_constants(segment: Segment, constants: Constants) -> Segment:
    nodes = [
        replace(node, op=_packed(node.op, constants.dtypes[node.block])) for node in segment.nodes
    ]
    return segment.with_nodes(nodes)
